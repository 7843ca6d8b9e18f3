"""Reading images from arrays, folders and named data sets."""
