"""A fixed suite of attacks over a model's cuts and defences, and what to deploy."""
