"""Opaque modules: those that run as they are, as one node (torch.fx calls them leaf modules).

Fake tensors cannot tell what such a call does, so a *probe* runs it alone on small real tensors,
and undoes its effects. Custom autograd functions and operators without a rule are probed too.

    module            the node's target, `OpaqueModule`
    probe             `Prober`, which makes inputs and runs one call in a sandbox. It uses:
      dispatch_log      logs ATen operations, and undoes their writes
      hidden_writes     catches writes to tensors that bypass the dispatcher
      probe_monitor     stops a probe before it does what could not be undone
      argument_check    checks that made-up arguments are safe to give to a kernel
      periodic_weights  replaces large weights by ones that take no memory
      constant_rng      makes random operations constant, for comparisons
      autograd_use      detects uses of autograd history from outside the call
    declared/         functions whose rows the user has declared, which are never probed
    backward_checks   whether a custom backward pass is linear in the gradient that it is given
    op_inference      from several probes: a call's results, effects and aliasing
    shape_inference   from probes at several sizes: its shapes, as symbolic expressions
    row_independence  whether a call keeps the rows of the batch independent. It uses:
      row_experiment    runs a node on all rows, or on some
      taint/            tracks which rows each element depends on
"""
