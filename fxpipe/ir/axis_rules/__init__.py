"""One table that says where each operator's axes go.

`table.py` gives each operator a rule, and explains how to add one. A rule is one of the kinds in
`kinds.py`, `einsum.py` and `reshape.py`. Applied to a call, it gives an `AxisMap`.

Three analyses read the table: `passes/batch_dim` follows the batch axis, `passes/tensor_parallel`
follows sharded axes, and `passes/unpad` follows token axes backwards. The rules know about none of
them, and assume nothing about how an axis is divided: its pieces need not be equal in size.
"""
