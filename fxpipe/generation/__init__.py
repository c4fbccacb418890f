"""Lets transformers' own `generate` drive a model whose weights are spread out.

Nothing is traced. For the length of a call each block belongs to one rank, which runs its `forward`
as it is, and so keeps its layer of the cache.
"""
