"""The models that a config can give by name. catalogue.py lists them."""
