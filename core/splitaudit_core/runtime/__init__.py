"""What a process needs to do its work: devices and precision, seeds, checkpoints, metrics and files."""
