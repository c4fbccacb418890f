"""What a call costs, counted while it runs, for code whose operations no graph lists.

`products` recognises the matrix products with a weight, and `tally` adds up FLOPs and bytes.
"""
