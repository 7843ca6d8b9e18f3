"""What a model is asked to do with its inputs: its labels, its loss and when two answers agree."""
