"""Each tensor rank's graph gives the unsplit model's answer, with no more traffic than it needs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)
from torch.utils.checkpoint import checkpoint

from fxpipe.ir.graph import info, is_random_node
from fxpipe.passes.tensor_parallel.tp_plan import read_tp_plan
from tests.compare import square
from tests.models import WIDTH, rows, tokens
from tests.passes.shared_fakes import shared_fakes  # noqa: F401  (a fixture)
from tests.passes.tensor_ranks import check_ranks, local_traces, random_plan
from tests.transformer import PLAN, Transformer, llama
from tests.zoo import CASES

PAIR = {"up": "colwise", "down": "rowwise"}


class Pair(nn.Module):
    """`between(pair, hidden)` lies between two split layers, and `after` follows them."""

    def __init__(self, between=lambda pair, h: h, after=lambda pair, x: x):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.randn(2 * WIDTH))
        self.between, self.after = between, after
        self.double()

    def forward(self, x):
        return self.after(self, self.down(self.between(self, self.up(x))))


def test_a_block_reduces_twice_in_each_pass(device):
    moves = check_ranks(Transformer().to(device), PLAN, *tokens(device))
    # The embedding and the head add one each, and biases are added on one rank.
    assert moves == {
        "partial_sum to replicate": 5,
        "replicate to replicate_partial_grad": 5,
        "replicate to partial_sum": 4,
    }


@pytest.mark.parametrize(("size", "lengths"), [(2, (8, 5)), (2, (7,)), (3, (4, 2)), (4, (2, 2))])
def test_sequences_need_not_divide(size, lengths, device):
    model = Transformer(depth=1, heads=2 * size, groups=size, tied=False).to(device)
    moves = check_ranks(model, PLAN, *tokens(device, lengths), size=size, sequence=True)
    assert (moves["partial_sum to shard"], moves["shard to replicate_partial_grad"]) == (3, 3)
    assert not moves["partial_sum to replicate"] + moves["shard to replicate"]


@pytest.mark.parametrize(("heads", "groups", "vocab"), [(3, 3, 24), (6, 3, 24), (4, 1, 25)])
def test_heads_and_words_need_not_divide(heads, groups, vocab, device):
    model = Transformer(1, heads, groups, vocab).to(device)
    check_ranks(model, PLAN, *tokens(device, (5, 3)))


def test_eager_attention_stays_split():
    ids, labels = tokens(lengths=(5, 3))
    model = llama(num_hidden_layers=1, attn_implementation="eager")
    moves = check_ranks(model, None, input_ids=ids, labels=labels, attention_mask=labels >= 0)
    assert moves == {"partial_sum to replicate": 3, "replicate to replicate_partial_grad": 3}


def overwrite(pair, h):
    h[..., :3] = h[..., 3:6] * 2
    return h


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.flip(-1) * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(-1) * 2


def heads(h):
    return h.unflatten(-1, (4, -1))


def squeezed_halves(h):
    """On two ranks, the axis of the halves has size 1, and has to outlast the squeeze."""
    halves = h.unflatten(-1, (2, -1))
    return (halves.sum(-1, keepdim=True).squeeze().unsqueeze(-1) * halves).flatten(-2)


BETWEEN = {  # and whether the ranks have to gather for it
    "in place": (lambda pair, h: h.add_(1).relu_(), False),
    "a whole weight": (lambda pair, h: h * pair.gain, False),
    "a size as a number": (lambda pair, h: h / h.shape[-1], False),
    "a new tensor": (lambda pair, h: h + h.new_ones(h.shape), False),
    "per head": (lambda pair, h: heads(h).softmax(-1).flatten(-2), False),
    "interleaved": (lambda pair, h: torch.stack([h[:, 0], h[:, 1]], 1).view_as(h[:, :2]), False),
    "einsum": (
        lambda pair, h: torch.einsum("bthd,bshd->bths", heads(h), heads(h))[..., :4].flatten(-2),
        False,
    ),
    "squeezed": (lambda pair, h: squeezed_halves(h), False),
    "recomputed": (lambda pair, h: checkpoint(F.gelu, h, use_reentrant=False), False),
    "over heads": (lambda pair, h: heads(h).softmax(-2).flatten(-2), True),
    "fused halves": (lambda pair, h: torch.cat(h.chunk(2, -1)[::-1], -1), True),
    "a norm": (lambda pair, h: F.layer_norm(h, h.shape[-1:]), True),
    "a custom function": (lambda pair, h: Doubled.apply(h), True),
    "through a view": (overwrite, True),
    "transposed": (lambda pair, h: h.mT.cumsum(-2).mT.contiguous().view(h.shape), True),
}


@pytest.mark.parametrize("name", BETWEEN)
@pytest.mark.usefixtures("shared_fakes")
def test_only_calls_across_the_split_gather(name, device):
    between, gathers = BETWEEN[name]
    moves = check_ranks(Pair(between).to(device), PAIR, rows(device, 3, 5), loss_fn=square)
    assert bool(moves["shard to replicate"] + moves["shard to replicate_partial_grad"]) == gathers


AFTER = {
    "a mean over tokens": lambda pair, x: x.mean(1),
    "a shift": lambda pair, x: x[:, 1:] - x[:, :-1],
    "a product of tokens": lambda pair, x: x @ x.mT,
    "flattened": lambda pair, x: F.normalize(x.flatten(0, 1), dim=-1),
    "sequence first": lambda pair, x: x.transpose(0, 1).reshape(-1, WIDTH).tanh(),
    "positions": lambda pair, x: x * torch.arange(x.shape[1], device=x.device)[:, None],
    "a penalty": lambda pair, x: x + pair.up.weight.square().sum(),
    "a transposed weight": lambda pair, x: x @ pair.up.weight.T @ pair.down.weight.T,
}


@pytest.mark.parametrize("name", AFTER)
@pytest.mark.usefixtures("shared_fakes")
def test_padded_tokens_never_reach_a_result(name, device):
    model = Pair(after=AFTER[name]).to(device)
    check_ranks(model, PAIR, rows(device, 3, 5), loss_fn=square, size=4, sequence=True)


@pytest.mark.parametrize("name", ["hf_t5", "hf_gpt2", "hf_bert"])
@pytest.mark.sweep
def test_any_plan_gives_the_same_answer(name):
    case = CASES[name]()
    plan = random_plan(case.model, seed=1)
    check_ranks(case.model, plan, loss_fn=case.loss, sequence=True, **case.inputs(3)[1])


def test_split_dropout_differs_between_ranks_and_whole_dropout_does_not():
    model = Pair(lambda pair, h: F.dropout(h, 0.5), lambda pair, x: F.dropout(x, 0.5))
    traces, *_ = local_traces(model, PAIR, (rows(),), {}, square, 2, False)
    first, second = ([info(n).serial for n in t.graph.nodes if is_random_node(n)] for t in traces)
    assert [a == b for a, b in zip(first, second, strict=True)] == [False, True]


@pytest.mark.parametrize("wrong", [0, 1], ids=["id", "label"])
def test_a_word_outside_the_vocabulary_is_refused(wrong):
    batch = tokens(lengths=(4, 4))
    batch[wrong][0, 0] = 24
    with pytest.raises(IndexError):
        check_ranks(Transformer(depth=0), {"embed": "rowwise"}, *batch)


def test_torchs_styles_mean_the_same_as_their_names():
    kinds = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    styles = {name: kinds[style](output_layouts=Shard(1)) for name, style in PLAN.items()}
    styles |= {"blocks.*.norm": SequenceParallel(), "blocks.*": PrepareModuleInput()}
    by_object, by_name = (read_tp_plan(Transformer(), plan, 2) for plan in (styles, PLAN))
    assert by_object.axes == by_name.axes
    assert (by_object.sequence, by_name.sequence) == (True, False)


def test_a_models_own_plan_is_found_inside_a_wrapper():
    model = llama()
    inner, wrapped = read_tp_plan(model, None, 2), read_tp_plan(nn.Sequential(model), None, 2)
    assert wrapped.axes == {f"0.{name}": axis for name, axis in inner.axes.items()}
    base = read_tp_plan(model, model.config.base_model_tp_plan, 2)
    assert base.axes["model.layers.0.self_attn.o_proj.weight"] == 1


@pytest.mark.parametrize(
    ("plan", "size", "message"),
    [
        ({"blocks.*.upp": "colwise"}, 2, r"'blocks.\*.upp', which matches no module.*Did you mean"),
        ({"head": "diagonal"}, 2, "'head' the unknown style 'diagonal'"),
        ({"head": "colwise"}, 5, "split no weight. embed is whole.*5 does not divide 24"),
        ({"blocks.0.norm": "colwise"}, 2, "blocks.0.norm is whole.*only linear layers"),
        (None, 2, "Transformer has none of its own"),
    ],
)
def test_a_bad_plan_is_refused_by_name(plan, size, message):
    with pytest.raises(ValueError, match=message):
        read_tp_plan(Transformer(), plan, size)
