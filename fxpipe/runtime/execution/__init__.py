"""Runs one call of a pipeline: the prologue, each rank's instructions, and the tail."""
