"""A config: its keys, how it is read, and what makes two the same."""
