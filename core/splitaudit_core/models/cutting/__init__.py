"""Cutting a model into a client half and a server half."""
