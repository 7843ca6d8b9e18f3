"""One run: preparing a folder for each party, and executing it."""
