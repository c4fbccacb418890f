"""Runs the Python of a model on lazy tensors, and records the calls that need parameters."""
