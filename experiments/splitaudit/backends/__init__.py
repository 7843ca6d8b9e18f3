"""Where parties run: local processes, a Ray cluster or Docker Compose."""
