"""The kinds of data. Each has a folder with a `Modality` and a loader, and an entry in kinds.py and sources.py."""
