"""The model's tensors while it is recorded: lazy and real ones, their views and their writes."""
