"""What reading any kind of data has in common."""
