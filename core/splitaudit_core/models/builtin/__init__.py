"""The models that a config can give by name. architecture.py lists them."""
