"""Rebuilding images from their activations: what a curious server tries, and what ResSFL trains against."""
