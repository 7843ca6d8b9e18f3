"""A model's values: reading, loading and resetting them, and telling which of them are secret."""
