"""The attack that knows the server's defences."""
