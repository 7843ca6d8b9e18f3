"""Images: reading them, making them and batching them."""
