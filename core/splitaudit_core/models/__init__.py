"""Networks, and where they are cut."""
