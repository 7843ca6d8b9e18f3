"""The server: the last N layers, the order of turns, aggregation and checkpoints."""
