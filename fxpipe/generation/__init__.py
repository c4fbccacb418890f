"""Lets transformers' own `generate` drive a model whose weights lie on several ranks.

Nothing is traced. For the length of a call each block belongs to one rank (`placed_blocks`), which
runs the block's own `forward`, and so keeps that layer of the KV cache. In one process the inputs
move to each block's device (`multi_device`). Under torchrun every process runs `generate`, and
skips the other ranks' blocks (`multi_process`).
"""
