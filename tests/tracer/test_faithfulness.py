"""What a model does besides calling layers must survive the trace and the cuts."""

import copy
import threading
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fxpipe import auto_pipeline
from fxpipe.runtime.lazy.switch import lazy_execution
from fxpipe.runtime.runners import threads as thread_runner
from tests.compare import assert_close, check_call, check_step, split, square
from tests.models import WIDTH, Layer, Net, rows

EVERY_BLOCK = {"ranks": 4, "split_at": ["blocks.1", "blocks.2", "blocks.3"], "microbatches": 3}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class NormaliseGradient(Reverse):
    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


class ClipGradient(Reverse):
    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.01, 0.01)


reverse = Reverse.apply


def no_grad_gate(layer, x):
    with torch.no_grad():
        gate = x.sigmoid()
        x.clamp_(max=0.5)
    return x * gate


def hooks_its_gradient(layer, x):
    if x.requires_grad:
        x.register_hook(lambda grad: grad * 2)
    return x


def writes_through_views(layer, x):
    x = x.clone()
    left = x[:, :4]
    x[:, 0] = 1.0
    left.mul_(2)
    x.t().add_(1)
    x.unsqueeze_(0)
    return x[0] + left.sum(-1, keepdim=True)


def fills_a_fresh_tensor(layer, x):
    out = torch.zeros(len(x), WIDTH, dtype=x.dtype, device=x.device)
    view = out[:, 2:]
    for column in range(3):
        out[:, column] = x[:, column].sin()
    return out + view.sum(1, keepdim=True)


def asserts(layer, x):
    assert x.isfinite().all(), f"{x}"
    return x


def adds_to_a_list(layer, x):
    torch._foreach_add_([x := x * 1], 1.0)
    return x


@torch.library.custom_op("tests::centre_", mutates_args=["x"])
def centre_(x: torch.Tensor) -> None:
    x.sub_(x.mean(0))


def centres_a_copy(layer, x):
    centre_(copy := x.detach().clone())
    return x + copy


class Rounding(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return result.round(decimals=1) if op is torch.ops.aten.sin.default else result


def within(context):
    def body(layer, x):
        with context():
            return x.sin()

    return body


ROW_WISE = {
    "a write that returns nothing": adds_to_a_list,
    "a dispatch mode": within(Rounding),
    "saved-tensor hooks": within(lambda: saved_tensors_hooks(torch.round, torch.clone)),
    "type of a tensor and a size": lambda layer, x: (
        x * 2 if (type(x), type(len(x))) == (torch.Tensor, int) and isinstance(int, type) else x
    ),
    "custom function": lambda layer, x: Reverse.apply(x),
    "custom function bound early": lambda layer, x: reverse(x),
    "no_grad block": no_grad_gate,
    "tensor hook": hooks_its_gradient,
    "views and writes": writes_through_views,
    "fresh tensor": fills_a_fresh_tensor,
    "checkpoint": lambda layer, x: checkpoint(torch.sin, x, use_reentrant=False),
    "reentrant checkpoint": lambda layer, x: checkpoint(torch.sin, x, use_reentrant=True),
    "squeeze": lambda layer, x: x[:, None].squeeze() * x[:, None].squeeze(0)[:, 0],
    "one-hot": lambda layer, x: x + F.one_hot(x.argmax(-1), WIDTH),
    "an assertion": asserts,
    "no symbolic form": lambda layer, x: x.take_along_dim(x.argsort(1), 1),
    "row numbers as values": lambda layer, x: x + torch.arange(len(x), device=x.device)[:, None],
    "row numbers as an index": lambda layer, x: (
        x * x[torch.arange(len(x), device=x.device), x.argmax(1)][:, None]
    ),
    "batch size as a number": lambda layer, x: x / x.size(0) ** 0.5,
    "two views of the batch": lambda layer, x: (
        torch.cat([x, -x.sin()]).exp().view(2, -1, WIDTH).sum(0)
    ),
    "mask assignment": lambda layer, x: x.index_put((x > 0.3,), x.new_zeros(())),
    "a loop over rows": lambda layer, x: torch.stack([row.softmax(0) for row in x]),
    "vmap": lambda layer, x: torch.vmap(torch.outer)(x, x).sum(1),
    "vmap that reads a shape": lambda layer, x: torch.vmap(lambda row: row / row.shape[0])(x),
    "a cross product": lambda layer, x: torch.linalg.cross(x[:, :3], x[:, 3:6]).sum(1, True) + x,
    "a bilinear form": lambda layer, x: F.bilinear(x, x, layer.weight.expand(WIDTH, -1, -1)),
    "isinstance on a size": lambda layer, x: x * (2 if isinstance(x.shape[0], int) else 3),
}
MIXING = {
    "a custom operator's write": centres_a_copy,
    "noise that rows share, in an opaque call": lambda layer, x: (
        x * (1 + 0 * torch.rand(())) + 0 * x[:, 0].tolist()[0]
    ),
    "values dealt out to rare places": lambda layer, x: x.masked_scatter(x > 1e4, layer.weight),
    "an operation with no rule": lambda layer, x: x.renorm(2, 1, 1e4),
    "centring": lambda layer, x: x - x.mean(0),
    "roll": lambda layer, x: x + x.roll(1, 0),
    "flip": lambda layer, x: x + x.flip(0),
    "softmax over rows": lambda layer, x: x.softmax(0),
    "running sum": lambda layer, x: x.cumsum(0),
    "attention between rows": lambda layer, x: (x @ x.T).softmax(1) @ x,
    "diagonal": lambda layer, x: (
        x * x[(row := torch.arange(len(x), device=x.device)), row][:, None]
    ),
    "a clipped weight gradient": lambda layer, x: x * ClipGradient.apply(layer.bias),
    "branch on any row": lambda layer, x: x / 2 if (x > 1e4).any() else x,
    "rows and columns exchanged": lambda layer, x: x.view(WIDTH, len(x)).softmax(0).view(-1, WIDTH),
    "first row": lambda layer, x: x + x[0],
    "reinterpreted memory": lambda layer, x: x.view(WIDTH, -1).t(),
    "branch on the mean": lambda layer, x: x if x.mean() > 100 else -x,
    "numpy across rows": lambda layer, x: (
        x - torch.as_tensor(x.detach().cpu().numpy().mean(0)).to(x)
    ),
    "mixing in the backward pass": lambda layer, x: NormaliseGradient.apply(x),
}


@pytest.mark.parametrize("name", ROW_WISE)
@pytest.mark.sweep
def test_row_wise_code_is_exact_in_microbatches(name, device):
    model = Net(block=lambda: Layer(ROW_WISE[name]))
    del model.blocks[2:]
    pipe, twin = split(model, device, 2, loss_fn=square, split_at=["blocks.1"], microbatches=3)
    check_step(pipe, twin, rows(device, 4))
    check_call(pipe, twin, rows(device, 7))
    assert pipe.plan.microbatches == 3


@pytest.mark.parametrize("name", MIXING)
def test_mixing_code_gets_one_microbatch_and_is_named(name, device):
    model = Net()
    model.blocks[1] = Layer(MIXING[name])
    del model.blocks[2:]
    pipe, twin = split(model, device, 2, loss_fn=square)
    with lazy_execution("never"):
        check_step(pipe, twin, rows(device))
    assert any(
        note.startswith("One micro-batch") and "blocks.1" in note for note in pipe.plan.notes
    )
    check_step(pipe, twin, rows(device, 5))  # which may be recorded, and must be as exact


class Overwrites(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x):
        x.data_ptr()  # makes it opaque
        x.sub_(self.change(x.detach()))


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_may_meet_in_what_an_opaque_call_writes(axis, device):
    def body(net, x):
        net.overwrite(x := net.blocks[0](x) * 1)
        return net.plain(x)

    model = Net(body)
    model.overwrite = Overwrites(lambda x: x.mean(axis, keepdim=True))
    pipe, twin = split(model, device, loss_fn=square)
    check_step(pipe, twin, rows(device))
    assert any("overwrite" in n and "mixes" in n for n in pipe.plan.notes) == (axis == 0)


def test_a_cut_just_before_a_write_in_place(device):
    model = Net(block=lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True)))
    for copies in (True, False):
        twin = copy.deepcopy(model.to(device))
        options = {"split_at": ["blocks.0.1", "blocks.2.1"], "copy_at_cuts": copies}
        pipe = auto_pipeline(copy.deepcopy(model), devices=[device] * 3, loss_fn=square, **options)
        check_step(pipe, twin, rows(device))


def test_awkward_values_cross_cuts(device):
    def body(net, x, flag, nothing=None):
        first = net.blocks[0](x)
        size, positive, constant = first.shape[1], first > 0, first.detach().round()
        strided, choice, unread = first.transpose(1, 2)[:, ::2], first.argmax(-1), first.exp()
        x = net.blocks[3](net.blocks[2](net.blocks[1](first)))
        x = x * positive + constant + choice[..., None] + unread.detach() / size
        return net.head(x) + strided.transpose(1, 2)[..., :3] * flag, nothing, size

    def loss_fn(output):
        return square(output[0])

    pipe, twin = split(Net(body), device, loss_fn=loss_fn, **EVERY_BLOCK)
    check_step(pipe, twin, rows(device, 5, 3), True, loss_fn=loss_fn)
    assert pipe(rows(device, 5, 7), False)[1:] == (None, 7)


def test_an_input_written_in_place_is_updated(device):
    def body(net, x, state):
        state.add_(net.blocks[0](x).detach())
        return net.plain(x + state)

    pipe, twin = split(Net(body), device, microbatches=2)
    x, states = rows(device), [rows(device).zero_() for _ in "ab"]
    assert_close(pipe(x, states[0]), twin(x, states[1]))
    assert_close(*states)


def test_an_autocast_block_inside_forward(device):
    def body(net, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            low = net.blocks[1](net.blocks[0](x))
        return low, net.head(net.blocks[3](net.blocks[2](low.float())))

    pipe, twin = split(Net(body).float(), device, **EVERY_BLOCK)
    check_call(pipe, twin, rows(device).float(), loss_fn=lambda out: square(out[1]), tolerance=2e-2)


@pytest.mark.parametrize(
    "normalise", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm]
)
def test_parametrizations_with_state(normalise, device):
    def make():
        torch.manual_seed(0)
        return Net(block=lambda: normalise(nn.Linear(WIDTH, WIDTH))).to(device)

    pipe, twin = auto_pipeline(make(), devices=[device] * 2, loss_fn=square), make()
    for _ in range(2):
        check_step(pipe, twin, rows(device))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_its_saving(reentrant, monkeypatch):
    def counted(*args, execute=thread_runner.execute):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            execute(*args)

    def wide(x):
        return x.repeat(1, 50).sin().cos().view(-1, 50, WIDTH).sum(1)

    monkeypatch.setattr(thread_runner, "execute", counted)
    totals = []
    for call in (wide, lambda x: checkpoint(wide, x, use_reentrant=reentrant)):
        saved = []
        pipe, _ = split(Net(block=lambda call=call: Layer(lambda _, x: call(x))), **EVERY_BLOCK)
        pipe(rows())
        totals.append(sum(tensor.numel() for tensor in saved))
    assert totals[1] < totals[0] / 10


def test_dropout_inside_a_checkpoint_repeats_its_mask(device):
    def body(layer, x):
        return checkpoint(lambda x: F.dropout(x, 0.5), x, use_reentrant=False)

    model, x = (
        Net(lambda net, x: sum(block(x) for block in net.blocks), lambda: Layer(body)),
        rows(device),
    )
    for block in model.blocks:
        nn.init.zeros_(block.weight)
        nn.init.ones_(block.bias)
    pipe, _ = split(model, device, microbatches=3)
    output = pipe(x)
    output.sum().backward()
    assert_close(sum(block.bias.grad.to(device) for block in model.blocks), output.sum(0))


@pytest.mark.slow
def test_an_expert_layer_with_its_own_balancing_loss_keeps_microbatches(device):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(WIDTH, 2)
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

        def forward(self, x):
            shares, out = self.router(x).softmax(-1), torch.zeros_like(x)
            for index, expert in enumerate(self.experts):
                chosen = shares.argmax(-1) == index
                out[chosen] = expert(x[chosen]) * shares[chosen][:, index, None]
            return out, shares.mean(0).square().sum()

    def body(net, x):
        balance = 0
        for block in net.blocks:
            x, term = block(x)
            balance = balance + term
        return square(net.head(x)) + balance

    pipe, twin = split(Net(body, Experts), device, microbatches=3)
    check_step(pipe, twin, rows(device, 12), loss_fn=lambda loss: loss)
    assert pipe.plan.microbatches == 3


def test_a_shape_that_depends_on_data_is_never_cut(device):
    def body(net, x):
        x = net.blocks[0](x)
        x = net.blocks[1](x[x[:, 0] > x[:, 0].median()])
        return net.head(net.blocks[3](net.blocks[2](x.sum(0, keepdim=True))))

    pipe, twin = split(Net(body), device, loss_fn=square)
    for batch in (6, 9):
        check_step(pipe, twin, rows(device, batch))


def test_an_opaque_shape_that_its_probe_did_not_foresee(device):
    model = Net(
        lambda net, x: net.head(net.blocks[3](net.blocks[2](net.blocks[1](net.blocks[0](x))))).sum(
            1
        )
    )
    model.blocks[1] = Layer(lambda layer, x: x[:, : min(len(x[0, :, 0].tolist()), 40)])
    pipe, twin = split(model, device, loss_fn=square)
    for length in (5, 50):
        check_step(pipe, twin, rows(device, 4, length))


Pair = namedtuple("Pair", "left right")


class Box:
    def __init__(self, tensor):
        self.tensor, self.label = tensor, "box"


def test_nested_values_come_back_in_their_own_types(device):
    def body(net, pair, options):
        out = net.plain(pair.left + options["boxes"][0].tensor)
        return {"pair": Pair(out, None), "box": Box(out.max(1)), "weight": net.head.bias}

    pipe, twin = split(Net(body), device, microbatches=2)
    inputs = Pair(rows(device), 3), {"boxes": [Box(rows(device))]}
    found = pipe(*inputs)
    assert_close(found, twin(*inputs))
    assert (type(found["pair"]), type(found["box"]), found["box"].label) == (Pair, Box, "box")
    assert found["box"].tensor.indices.shape == (6,)


def test_sequence_first_with_a_shared_mask_as_long_as_the_batch(device):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0)
    model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).double()
    pipe, twin = split(model, device, loss_fn=square, microbatches=3)
    mask = torch.randn(6, 6, dtype=torch.float64, device=device)
    check_step(pipe, twin, rows(device, 6, 6), mask)
    check_step(pipe, twin, rows(device, 6, 1), mask)


def test_an_ambiguous_batch_axis_shows_how_to_state_it():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0)
    model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).double()
    with pytest.raises(ValueError, match=r"batch_axes=\{'src': 1\}"):
        split(model, microbatches=2)[0](rows("cpu", 6, 1))
    check_call(*split(model, microbatches=2, batch_axes={"src": 1}), rows("cpu", 6, 1))


def test_other_threads_run_the_model_while_it_is_traced():
    model, x, results = Net(block=lambda: Layer(lambda layer, x: Reverse.apply(x))), rows(), []
    expected = model(x)

    def elsewhere(net, x):
        thread = threading.Thread(
            target=lambda: results.append(net.plain(expected.new_ones(2, WIDTH)))
        )
        thread.start()
        thread.join()
        return net.plain(x)

    model.body = elsewhere
    assert_close(auto_pipeline(model, devices=["cpu"] * 2)(x), expected)
    assert results and all(type(result) is torch.Tensor for result in results)


@pytest.mark.slow
def test_an_opaque_module_that_first_brings_two_inputs_together(device):
    class Masking(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x) * torch.as_tensor(mask.cpu().numpy()).to(x)[..., None]

    model = Net(lambda net, x, mask: net.plain(net.masking(x, mask)))
    model.masking = Masking(WIDTH, WIDTH).double()
    pipe, twin = split(model, device, loss_fn=square, microbatches=2)
    for batch, length in ((5, 5), (4, 7)):
        check_step(pipe, twin, rows(device, batch, length), torch.rand(batch, length).to(device))
    assert (pipe.traces, pipe.plan.microbatches) == (1, 2)


def updates_its_weights(layer, x):
    with torch.no_grad():
        layer.count += 1
        layer.gain.clamp_(0, 0.5)
    layer.gain.data *= 0.9
    return x * layer.gain / layer.count


def tracks_a_mean(layer, x):
    centred = (x - layer.count).sin()
    layer.count.lerp_(x.detach().mean(), 0.5)
    return centred


@pytest.mark.parametrize("body", [updates_its_weights, tracks_a_mean])
@pytest.mark.parametrize("recompute", [False, True])
def test_state_is_updated_once_per_step(body, recompute, device):
    def block():
        layer = Layer(body)
        layer.register_buffer("count", torch.ones(()))
        layer.gain = nn.Parameter(torch.rand(WIDTH))
        return layer

    pipe, twin = split(
        Net(block=block), device, loss_fn=square, microbatches=3, recompute=recompute
    )
    for check in (check_step, check_call):
        check(pipe, twin, rows(device))
    assert not pipe.plan.notes


def test_one_tensor_passed_twice_is_one_tensor(device):
    pipe, twin = split(Net(lambda net, a, b: net.plain(a if a is b else a + b)), device)
    x = rows(device)
    for other in (x, x + 1, x):
        assert_close(pipe(x, other), twin(x, other))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_recomputed_by_a_hook_keeps_microbatches(device):
    def make():
        torch.manual_seed(0)
        return Net(block=lambda: nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH))).to(device)

    pipe = auto_pipeline(make(), devices=[device] * 2, loss_fn=square, microbatches=2)
    check_step(pipe, make(), rows(device))
    assert not any("whole batch" in note for note in pipe.plan.notes)


def test_packed_sequences(device):
    class Recurrent(nn.LSTM):
        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), True, False)
            packed = super().forward(packed)[0]
            return nn.utils.rnn.pad_packed_sequence(packed, True, total_length=x.shape[1])[0]

    model = Net(lambda net, x, lengths: net.plain(net.recurrent(net.blocks[0](x), lengths)))
    model.recurrent = Recurrent(WIDTH, WIDTH).double()
    pipe, twin = split(model, device, loss_fn=square, microbatches=2)
    for lengths in ([5, 2, 3, 1], [2, 2, 7]):
        check_step(pipe, twin, rows(device, len(lengths), max(lengths)), torch.tensor(lengths))
        assert pipe.plan.microbatches == 2


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_zeroes_its_padding_in_inference(device):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True)
    pipe, twin = split(nn.TransformerEncoder(layer, 3), device, loss_fn=square, microbatches=2)
    padding = (torch.arange(5) >= torch.tensor([5, 4, 2, 1])[:, None]).to(device)
    inputs = rows(device, 4, 5).float(), None, padding
    check_step(pipe, twin, *inputs)
    assert pipe.plan.microbatches == 2
    with torch.no_grad():
        check_call(pipe.eval(), twin.eval(), *inputs)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_and_an_embedding_bag(device):
    from torch.jit._script import script  # torch 2.16 no longer exports it as torch.jit.script

    def make():  # a deep copy of a scripted module gets no gradients
        torch.manual_seed(0)
        scripted = script(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()))
        return nn.Sequential(nn.EmbeddingBag(9, WIDTH), scripted, Net()).to(device, torch.float64)

    pipe, twin = auto_pipeline(make(), devices=[device] * 3, loss_fn=square, microbatches=2), make()
    check_step(pipe, twin, torch.randint(9, (6, 4), device=device))
    assert not any("whole batch" in note for note in pipe.plan.notes)


def test_sizes_as_numbers_when_an_input_is_named_batch(device):
    class Scaled(Net):
        def forward(self, batch):
            return self.plain(batch) / (batch.shape[0] * batch.shape[2])

    pipe, twin = split(Scaled(), device, loss_fn=square, microbatches=2)
    for inner in (3, 5):  # the third axis is symbolic from its second size on
        check_step(pipe, twin, rows(device, 6, 2, inner))
