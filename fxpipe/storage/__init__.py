"""Weights on their way to and from the disk: loading, initialising and checkpoints."""
