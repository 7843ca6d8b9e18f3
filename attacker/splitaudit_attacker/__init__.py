"""The malicious client: its gradient oracle, the attacks and surrogate fitting."""
