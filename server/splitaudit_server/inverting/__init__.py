"""The curious server: it follows the protocol, and then rebuilds clients' images from what they sent."""
