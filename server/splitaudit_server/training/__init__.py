"""Answering steps and aggregating weights. limits.py refuses values that would ruin training."""
