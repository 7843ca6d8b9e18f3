"""Grids of experiments that repeat no work."""
