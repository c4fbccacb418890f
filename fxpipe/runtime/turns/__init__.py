"""The last resort under torchrun: every process runs the model's own code, and they take turns.

As in `generation`, a module that has weights runs only on the rank that holds them. Here the code
around it may do anything, autograd and raw kernels included, so every rank gets a real tensor for
each result, and all build the same autograd graph. Each use of weights is tried in this order:

    the module, on its rank        unless it does more than return tensors and update its buffers
    each call in it, on that rank  likewise; the rest of its code then runs on every rank
    the call, on every rank        with copies of its weights, fetched for that use
    gathered for the whole call    the weights that a `torch.func` transform is applied to

    turn_taking   finds the modules and the calls that use weights
    isolation     runs one of them on its rank, and undoes it if others could not skip it
    results       gives its results to all ranks, forward and backward
"""
