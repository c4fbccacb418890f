"""Tensor parallelism: from a plan for the weights to the trace that one tensor rank runs."""
