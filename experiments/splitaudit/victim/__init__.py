"""The model that a config names: building it, checking it and listing its cuts."""
