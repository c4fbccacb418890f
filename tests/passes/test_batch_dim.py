"""The batch axis follows the axis rules, and one line gives a custom operator micro-batches."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxpipe._torch.rng import StepSeed
from fxpipe.ir.axis_rules.axis_map import Reduction
from fxpipe.ir.axis_rules.einsum import Einsum
from fxpipe.ir.axis_rules.kinds import Along, Batched
from fxpipe.ir.axis_rules.table import AXIS_RULES, register
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.layouts import PARTIAL_SUM
from fxpipe.tracer.cache import TraceCache
from tests.compare import check_step, split, square
from tests.passes.tensor_ranks import check_ranks

WIDTH = 4


@torch.library.custom_op("mylib::relu", mutates_args=())
def centre(x: Tensor, dim: int) -> Tensor:
    """Has the name of a pointwise ATen operator, and is none."""
    return x - x.mean(dim, keepdim=True)


centre.register_fake(lambda x, dim: torch.empty_like(x))
centre.register_autograd(
    lambda ctx, grad: (centre(grad, ctx.dim), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "dim", inputs[1]),
)


@torch.library.custom_op("mylib::column_sums", mutates_args=())
def column_sums(x: Tensor) -> Tensor:
    return x.sum(0)


column_sums.register_fake(lambda x: x.new_empty(x.shape[1:]))


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.middle, self.down = nn.Linear(WIDTH, WIDTH), middle, nn.Linear(WIDTH, WIDTH)
        self.double()

    def forward(self, x):
        return self.down(self.middle(self.up(x)))


@pytest.fixture(autouse=True)
def own_table(monkeypatch):
    monkeypatch.setattr(AXIS_RULES, "entries", dict(AXIS_RULES.entries))


def batch(device="cpu"):
    return torch.randn(6, 3, WIDTH, dtype=torch.float64, device=device)


def trace_of(model):
    traces = TraceCache(model, torch.device("cpu"), {"x": 0})
    return traces.get(Inputs.of(model.forward, (batch(),), {}), None, StepSeed())[0]


def test_without_a_rule_a_custom_operator_is_only_tested_at_the_traced_size():
    assert trace_of(Around(lambda x: centre(x, -1))).sizes.limits
    assert trace_of(Around(lambda x: centre(x, 0))).batching.cross_batch_nodes


@pytest.mark.parametrize(
    "rule",
    [Along(), Batched(x=1), Einsum("x: ... _ -> ... _")],
    ids=lambda rule: type(rule).__name__,
)
def test_a_rule_shows_rows_to_stay_apart_at_any_size(rule):
    register("mylib::relu", rule)
    trace = trace_of(Around(lambda x: centre(x, -1)))
    assert not trace.batching.cross_batch_nodes and not trace.sizes.limits


def test_a_custom_operator_with_a_rule_runs_on_microbatches(device):
    register("mylib::relu", Along())
    pipe, twin = split(
        Around(lambda x: centre(x, -1).relu()), device, 2, microbatches=3, loss_fn=square
    )
    check_step(pipe, twin, batch(device))
    assert pipe.plan.microbatches == 3 and not any("stands for" in n for n in pipe.plan.notes)


def test_a_rule_shows_where_a_custom_operator_mixes_rows():
    register("mylib::relu", Along())
    assert trace_of(Around(lambda x: centre(x, 0))).batching.cross_batch_nodes


@pytest.mark.parametrize("rule", [Batched(input=1), Einsum("input: ... _ -> ... _")])
def test_a_rule_with_a_mistyped_argument_is_refused(rule):
    register("mylib::relu", rule)
    with pytest.raises(ValueError, match=r"argument 'input'.*Its arguments are x, dim"):
        trace_of(Around(lambda x: centre(x, -1)))


def test_an_aten_operator_without_a_rule_is_named():
    trace = trace_of(Around(lambda x: x.renorm(2, 0, 1.0)))
    assert "aten::renorm has no axis rule" in trace.batching.obstacle(set(trace.graph.nodes))


def test_a_declared_sum_over_the_batch_gives_a_partial_result():
    register("mylib::column_sums", Einsum("x: b ... -> ...", reduce={"b": Reduction.SUM}))
    trace = trace_of(Around(lambda x: column_sums(x.detach()) + x))
    assert PARTIAL_SUM in trace.batching.layouts.values()


@pytest.mark.parametrize("tensor_parallel", [False, True])
def test_a_custom_operator_runs_on_tensor_shards_only_if_its_rule_says_so(tensor_parallel):
    register("mylib::relu", Along(tensor_parallel=tensor_parallel))
    plan = {"up": "colwise", "down": "rowwise"}
    moves = check_ranks(Around(lambda x: centre(x, 1)), plan, batch(), loss_fn=square)
    assert bool(moves["shard to replicate"]) != tensor_parallel


def cross_with_one_vector(x):
    crossed = torch.linalg.cross(x.new_ones(1, 1, 3), x[..., :3])
    return torch.cat([crossed, x[..., 3:]], -1)


def look_up_in_a_table_of_rows(x):
    table = x.transpose(0, 1).flatten(1)  # [token, batch * feature]
    ids = torch.arange(x.shape[1], device=x.device).flip(0)
    return F.embedding(ids, table).unflatten(1, (-1, WIDTH)).transpose(0, 1)


def solve_for_vectors(x):
    vectors = x.transpose(0, 1)
    matrices = torch.diag_embed(vectors.square() + 1) + 0.1
    return torch.linalg.solve(matrices, vectors).transpose(0, 1)


def loss_of_one_guess(output):
    return torch.ops.aten.mse_loss(output.new_ones(1, 1, 1), output)


@pytest.mark.parametrize(
    "middle", [cross_with_one_vector, look_up_in_a_table_of_rows, solve_for_vectors]
)
def test_rows_stay_apart_on_any_axis_that_a_rule_labels(middle, device):
    options = dict(microbatches=4, loss_fn=loss_of_one_guess, batch_axes={"x": 0})
    pipe, twin = split(Around(middle), device, 2, **options)
    check_step(pipe, twin, batch(device), loss_fn=loss_of_one_guess)
    assert pipe.plan.microbatches == 4 and not any("stands for" in n for n in pipe.plan.notes)


def joined(x):
    return torch.cat([x, x.square(), x.sin()]).tanh()


def interleaved(x):
    return torch.stack([x, x.square()], 1).flatten(0, 1).tanh()


def difference(first, second, *others):
    return first - 2 * second


def time_major(x):
    flat = x.transpose(0, 1).flatten(0, 1)
    shifted = torch.cat([flat[len(x) :], flat[: len(x)]])
    return shifted.unflatten(0, (x.shape[1], -1)).transpose(0, 1)


PAIRS = {
    "chunk": lambda x: difference(*joined(x).chunk(3)),
    "tensor_split": lambda x: difference(*torch.tensor_split(joined(x), 3)),
    "split": lambda x: difference(*joined(x).split(len(x))),
    "unequal split": lambda x: joined(x).split([2 * len(x), len(x)])[1],
    "slices": lambda x: joined(x)[: len(x)] - joined(x)[-len(x) :].square(),
    "narrow": lambda x: joined(x).narrow(0, len(x), len(x)),
    "every other": lambda x: difference(interleaved(x)[::2], interleaved(x)[1::2]),
    "time major": time_major,
}


@pytest.mark.parametrize("middle", PAIRS.values(), ids=PAIRS)
def test_rows_stay_apart_when_batches_are_joined_and_parted(middle, device):
    pipe, twin = split(Around(middle), device, 2, microbatches=4, loss_fn=square)
    for rows in (6, 5):
        check_step(pipe, twin, batch(device)[:rows])
    assert pipe.plan.microbatches == 4 and not any("stands for" in n for n in pipe.plan.notes)
    assert pipe.traces == 1


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: joined(x)[1 : len(x) + 1],
        lambda x: joined(x)[::3],
        lambda x: difference(*interleaved(x).chunk(2)),
        lambda x: torch.cat(x.chunk(2)[::-1]),
    ],
)
def test_rows_mix_when_batches_are_parted_elsewhere(middle):
    batching = trace_of(Around(middle)).batching
    assert batching.cross_batch_nodes or batching.symbol is None


def test_an_input_that_is_flattened_and_reshaped_by_the_batch_size_has_rows():
    class Conditioned(Around):
        def forward(self, x, sizes):
            condition = self.up(sizes.flatten()[:, None].expand(-1, WIDTH))
            return self.down(x + condition.reshape(len(x), -1)[:, None, :WIDTH])

    model, sizes = Conditioned(None), torch.randn(6, 2, dtype=torch.float64)
    inputs = Inputs.of(model.forward, (batch(), sizes), {})
    trace = TraceCache(model, torch.device("cpu"), {}).get(inputs, None, StepSeed())[0]
    assert trace.sizes.places(trace.batching.symbol) == [(0, 0), (1, 0)]
    assert not trace.batching.cross_batch_nodes
