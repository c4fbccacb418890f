"""The search for the best cuts, placement, micro-batch count, schedule and recomputation."""
