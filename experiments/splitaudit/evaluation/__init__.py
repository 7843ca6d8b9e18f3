"""Scoring a run against the truth, which no party holds."""
