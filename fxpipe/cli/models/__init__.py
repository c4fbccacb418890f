"""Builds the model that a command line names, with a batch for it."""
