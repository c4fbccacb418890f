"""Lazy execution: overlap for models whose graph depends on the batch's values.

A trace serves many calls, so it cannot hold a loop over a batch's images. Here the model's Python
runs once for each call. Whatever needs no parameter is computed on the spot, as ordinary Python,
and every other operation is only recorded (`recording`). Each micro-batch then gets a part of the
results, and runs just what that part depends on (`division`), by a rule for each call (`slicing`).
"""
