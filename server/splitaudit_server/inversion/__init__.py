"""The curious server: it follows the protocol, and then rebuilds clients' data from what they sent."""
