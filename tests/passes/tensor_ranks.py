"""Runs each tensor rank's graph in a thread, beside the unsplit model. No pipeline is involved."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from fxpipe._torch.rng import StepSeed
from fxpipe.ir import graph
from fxpipe.ir.graph import has_effects, info, value
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.layouts import TensorShard
from fxpipe.ir.sizes import depends_on_data, evaluate
from fxpipe.opaque.module import OpaqueModule
from fxpipe.passes.tensor_parallel import TensorParallelContext, shard_tensors, unshardable_weights
from fxpipe.passes.tensor_parallel.collectives import Redistribute, TensorGroup
from fxpipe.passes.tensor_parallel.tp_plan import read_tp_plan
from fxpipe.tracer.cache import TraceCache
from tests.compare import assert_close


class Mailbox:
    def __init__(self, size):
        self.barrier, self.offers = threading.Barrier(size, timeout=20), [None] * size


@dataclass(frozen=True)
class ThreadGroup(TensorGroup):
    mailbox: Mailbox

    def all_gather(self, x):
        self.mailbox.offers[self.rank] = x
        self.mailbox.barrier.wait()
        whole = torch.stack(self.mailbox.offers)
        self.mailbox.barrier.wait()
        return whole

    def all_reduce(self, x, largest=False):
        return self.all_gather(x).amax(0) if largest else self.all_gather(x).sum(0, dtype=x.dtype)

    def reduce_scatter(self, x):
        return self.all_reduce(x)[self.rank]


def random_plan(model, seed):
    """Any plan has to give the right answer, however silly it is."""
    styles = random.Random(seed)
    weights = model.named_parameters(remove_duplicate=False)
    layers = (n.removesuffix(".weight") for n, w in weights if w.dim() == 2)
    return {name: styles.choice(["colwise", "colwise", "rowwise", "replicate"]) for name in layers}


def local_traces(model, plan, args, kwargs, loss_fn, size, sequence):
    sharding, mailbox = read_tp_plan(model, plan, size), Mailbox(size)
    inputs = Inputs.of(model.forward, args, kwargs)
    traces = TraceCache(model, inputs.tensors[0].device, {}, sharding.axes)
    trace, point = traces.get(inputs, loss_fn, StepSeed(), True)
    sharding.keep_whole_all(unshardable_weights(trace))
    groups = (ThreadGroup(size, rank, mailbox) for rank in range(size))
    local = [
        shard_tensors(trace, TensorParallelContext(sharding.axes, g, sequence)) for g in groups
    ]
    return local, sharding.axes, inputs.tensors, point, mailbox


def check_ranks(model, plan, *args, loss_fn=None, size=2, sequence=False, tolerance=None, **kwargs):
    """Compares the loss and every gradient on every rank, and counts the collectives by kind."""
    traces, axes, inputs, point, mailbox = local_traces(
        model, plan, args, kwargs, loss_fn, size, sequence
    )

    def part(name, tensor, rank):
        return tensor.chunk(size, axes[name])[rank] if name in axes else tensor

    def step(rank):
        weights = {
            name: part(name, w.detach(), rank).clone().requires_grad_(w.requires_grad)
            for name, w in traces[rank].weights.items()
        }
        torch.autograd.set_multithreading_enabled(False)
        try:
            loss = interpret(traces[rank], weights, inputs, point)
            loss.backward()
        except Exception:
            mailbox.barrier.abort()
            raise
        return loss, weights

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(step, rank) for rank in range(size)]
    futures_by_blame = sorted(futures, key=lambda f: "Broken" in repr(f.exception()))
    futures_by_blame[0].result()

    model.zero_grad()
    output = model(*args, **kwargs)
    expected = loss_fn(output) if loss_fn else getattr(output, "loss", output)
    expected.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    floor = 0.01 * float(torch.stack([grad.norm() for grad in grads.values()]).norm())
    for rank, (loss, weights) in enumerate(future.result() for future in futures):
        assert_close(loss, expected, tolerance, what="the loss")
        for name, grad in grads.items():
            assert_close(weights[name].grad, part(name, grad, rank), tolerance, floor, name)
    return redistributions(traces[0])


def redistributions(trace):
    def name(layout):
        return "shard" if isinstance(layout, TensorShard) else layout.name.lower()

    moves = (n.target for n in graph.ancestors([trace.loss]) if isinstance(n.target, Redistribute))
    return Counter(f"{name(move.source)} to {name(move.target)}" for move in moves)


def interpret(trace, weights, inputs, point):
    """Also checks each value's stated shape, on which the planner and the transport rely."""
    device, seed = inputs[0].device, StepSeed()
    seed._seed = 0
    values = dict(zip(trace.placeholders, inputs, strict=True))
    for node in sorted(graph.ancestors([trace.loss, *filter(has_effects, trace.graph.nodes)])):
        if node.op == "get_attr":
            values[node] = weights[node.target]
        elif node.op == "call_function":
            args, kwargs = graph.concrete_arguments(
                (node.args, node.kwargs), values.get, point, device
            )
            if graph.is_random_node(node) and not isinstance(node.target, OpaqueModule):
                with seed.seeded(device, info(node).serial):
                    values[node] = graph.run_node(node, args, kwargs, device)
            else:
                values[node] = graph.run_node(node, args, kwargs, device)
        if info(node).value and not depends_on_data(shape := value(node).shape):
            assert values[node].shape == tuple(evaluate(dim, point) for dim in shape), node
    return values[trace.loss]
