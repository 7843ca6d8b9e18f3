"""Flower starts the parties, and they speak splitaudit's own protocol. docs/deployment.md says why."""
