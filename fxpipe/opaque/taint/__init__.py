"""Taint tracking: which rows of the batch each element of a real tensor depends on.

dependence      the entry point: runs a call down each branch, and gives the verdict
tracked_run     one such run, forwards and backwards
tracker         turns tracking on, as two torch modes:
  aten_mode       propagates taints through ATen operations
  function_mode   sees what Python learns about a tensor: sizes, values, slices
  observations    what the two have found, and the branches on the batch
counts          Python integers that depend on the batch
propagation     one operation's result taints, from `rules/` or from the axis rules
bits            the flags of a taint
shadow_memory   stores a taint for each element
"""
