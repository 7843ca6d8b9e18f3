"""Finding the cheapest defence that meets the limits, where the config has none."""
