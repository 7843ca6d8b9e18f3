"""Fitting a surrogate to labels, predictions or gradients."""
