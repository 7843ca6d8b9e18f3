"""A client: its connection to the server, and the honest training loop."""
