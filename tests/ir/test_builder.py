"""A pass's replacement of a node leaves a consistent trace, and `lint` notices one that is not."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import Tensor, nn

from fxpipe.ir.builder import GraphBuilder
from fxpipe.ir.graph import info, listing
from fxpipe.passes import manager
from tests.compare import check_call, split


class Doubling(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        doubled = self.first(x) * 2
        doubled[:, :2] += 1
        result = self.last(doubled) * 2
        return result, result[:, 1:]


@pytest.fixture
def run_with_pass(monkeypatch):
    """Compares the model with its twin, with one more pass, which is given a builder."""

    def run(rewrite):
        def extra(trace, context):
            with GraphBuilder(trace, context.fakes) as builder:
                products = trace.graph.find_nodes(op="call_function", target=Tensor.mul)
                rewrite(trace, builder, products)
            trace.lint()
            return trace

        first = replace(manager.PASSES[0], run=extra)
        monkeypatch.setattr(manager, "PASSES", (first, *manager.PASSES[1:]))
        pipe, twin = split(Doubling(), ranks=2, microbatches=2)
        check_call(pipe, twin, torch.randn(4, 4), loss_fn=lambda output: output[1].square().sum())

    return run


def test_readers_views_writes_and_results_move_to_the_new_node(run_with_pass):
    def add_instead(trace, builder, products):
        with builder:
            for node in products:
                x = node.args[0]
                assert builder.replace(node, partial(builder.call, Tensor.add, x, x))
        whole, view = trace.results
        assert whole.target is Tensor.add and info(view).base is whole

    run_with_pass(add_instead)


@pytest.mark.parametrize("other", [Tensor.double, Tensor.detach, Tensor.flatten, Tensor.item])
def test_a_replacement_that_does_not_fit_leaves_the_graph_as_it_was(other, run_with_pass):
    def rewrite(trace, builder, products):
        before, x = listing(trace.graph), products[0].args[0]

        def emit():
            source = builder.call(Tensor.sum, x) if other is Tensor.item else x
            return builder.call(other, builder.call(Tensor.add, source, source))

        assert not builder.replace(products[0], emit)
        assert listing(trace.graph) == before

    run_with_pass(rewrite)


FAULTS = {
    "has other operands": lambda trace, node: setattr(info(node), "operands", ()),
    "is parameter-free": lambda trace, node: setattr(info(node), "parameter_free", True),
    "is a view of no earlier": lambda trace, node: setattr(info(node), "base", node.next),
    "has no NodeInfo": lambda trace, node: node.meta.clear(),
    "is not in its graph": lambda trace, node: trace.graph.erase_node(trace.results[1]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_lint_names_a_broken_invariant(message, run_with_pass):
    with pytest.raises(AssertionError, match=message):
        run_with_pass(lambda trace, builder, products: FAULTS[message](trace, products[-1]))
