"""Tables, and ready-made features, which are tables of numbers alone."""
