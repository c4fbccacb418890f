"""Divides a recorded graph into micro-batches, by slicing it backward from its results."""
