"""One-dimensional signals, such as sensor readings, with one channel or several."""
