"""Making inputs to ask about."""
