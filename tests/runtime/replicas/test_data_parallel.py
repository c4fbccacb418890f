"""Replicas, each with a shard, against the unsplit model on the whole batch."""

import copy
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from fxpipe import auto_pipeline
from fxpipe._torch.remote_parameters import is_remote
from fxpipe.runtime.execution.traced_state import TracedStepState
from fxpipe.runtime.params.dtensors import local_tensor
from tests.compare import assert_close, assert_same_state, assert_same_weights, spread, square
from tests.models import WIDTH, Language, Layer, Net, itself, rows, tokens
from tests.ranks import on_ranks, rank

with_and_without_fsdp = pytest.mark.parametrize("fsdp", [False, True])


def shard(pipe, batch, first):
    """The first replica gets `first` rows, and the second the rest."""
    return [(tensor[first:] if pipe.data_rank else tensor[:first]) for tensor in batch]


def check(pipe, twin, batch, first, loss_fn=itself):
    expected = loss_fn(twin(*batch))
    expected.backward()
    assert_close(pipe.train_step(*shard(pipe, batch, first)), expected)
    assert_same_state(pipe, twin)


def replicated(model, device, example, **options):
    return spread(model, device, example_args=example, data_parallel=2, microbatches=2, **options)


def train(device, fsdp, schedule):
    pipe, twin = replicated(Language(), device, tokens(device), fsdp=fsdp, schedule=schedule)
    optimizers = [torch.optim.AdamW(model.parameters(), lr=0.01) for model in (pipe, twin)]
    for lengths, first in [((16, 14, 11, 9, 6, 3), 3), ((0, 0, 7, 5, 1), 2), ((5, 4, 3), 2)]:
        check(pipe, twin, tokens(device, lengths), first)
        assert_close(pipe.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(twin.parameters(), 0.1))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(pipe, twin)
    pipe.load_state_dict(twin.state_dict())
    assert pipe.verify(*tokens(device)).gradients or fsdp
    held = sum(local_tensor(p).numel() for p in pipe.parameters() if not is_remote(p))
    return held / sum(p.numel() for p in twin.parameters())


@pytest.mark.parametrize(("fsdp", "schedule"), [(False, "1f1b"), (False, "zb-v"), (True, "zb-v")])
@pytest.mark.sweep
def test_uneven_shards_train_as_the_whole_batch_does(fsdp, schedule, device):
    assert sum(on_ranks(4, train, device, fsdp, schedule)) == pytest.approx(1 if fsdp else 2)


def accumulate(device, fsdp):
    pipe, twin = replicated(Language(), device, tokens(device), fsdp=fsdp)
    for deferred in (False, True, True, False):
        batch = tokens(device)
        twin(*batch).backward()
        with pipe.log_communication() as log, pipe.no_sync() if deferred else nullcontext():
            pipe.train_step(*shard(pipe, batch, 3))
        averaged = sum(e.nbytes for e in log.entries if e.operation == "average gradients")
        once = 2 * sum(p.nbytes for p in twin.parameters())
        assert averaged == (0 if deferred or fsdp else once)
    assert_same_state(pipe, twin)


@with_and_without_fsdp
def test_no_sync_puts_off_the_averaging(fsdp, device):
    on_ranks(4, accumulate, device, fsdp)


def calls(device, fsdp):
    """The model's own loss covers all replicas. Two calls wait for their backward passes."""
    pipe, twin = replicated(Language(), device, tokens(device), fsdp=fsdp)
    batches = [tokens(device), tokens(device, (9, 1, 4, 2))]
    losses = [(pipe(*shard(pipe, batch, 2)), twin(*batch)) for batch in batches]
    with torch.no_grad():
        assert_close(pipe(*shard(pipe, batches[0], 4)), twin(*batches[0]))
    for found, expected in losses:
        assert_close(found, expected)
        found.backward(), expected.backward()
    assert_same_state(pipe, twin)


@with_and_without_fsdp
@pytest.mark.sweep
def test_two_calls_may_wait_for_their_backward_passes(fsdp, device):
    on_ranks(4, calls, device, fsdp)


def own_loss(device, fsdp):
    """A loss that the caller computes is averaged, as under DistributedDataParallel."""
    pipe, twin = replicated(Net(), device, rows(device), fsdp=fsdp)
    batch = rows(device)
    output = pipe(*shard(pipe, [batch], 3))
    assert_close(output, shard(pipe, [twin(batch)], 3)[0])
    square(output).backward(), square(twin(batch)).backward()
    assert_same_state(pipe, twin)


@with_and_without_fsdp
def test_a_loss_that_the_caller_computes_is_averaged(fsdp, device):
    on_ranks(4, own_loss, device, fsdp)


def own_padding(device, fsdp):
    pipe, twin = replicated(Language(), device, tokens(device), fsdp=fsdp)
    ids, labels = tokens(device)
    expected = twin(ids, labels)
    expected.backward()
    batch = (ids[3:, :9], labels[3:, :9]) if pipe.data_rank else (ids[:3], labels[:3])
    assert_close(pipe.train_step(*batch), expected)
    assert_same_state(pipe, twin)


@with_and_without_fsdp
def test_shards_may_be_padded_to_different_lengths(fsdp, device):
    on_ranks(4, own_padding, device, fsdp)


def contrast(net, x, weights):
    features = F.normalize(net.plain(x - x.mean(0)))
    numbers = torch.arange(len(x), device=x.device)
    each = F.cross_entropy(features @ features.T * net.temperature, numbers, reduction="none")
    return (each * weights / weights.sum()).sum() + features[numbers, numbers % 3].mean()


def rows_that_mix(device, fsdp):
    model = Net(contrast)
    model.temperature = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
    batch = rows(device, 7), torch.rand(7, dtype=torch.float64).to(device)
    pipe, twin = replicated(model, device, batch, fsdp=fsdp)
    check(pipe, twin, batch, 4)


@with_and_without_fsdp
def test_a_contrastive_loss_covers_all_replicas(fsdp, device):
    on_ranks(4, rows_that_mix, device, fsdp)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Layer(lambda layer, y: y) for _ in range(3))

    def forward(self, x):
        rows = [self.experts[int(row[0] > 0)](row) for row in x.tolist() and x]
        return torch.stack(rows)


def rare_expert(device, fsdp):
    model = Net()
    model.blocks[0] = Experts()
    batch = rows(device).abs() * torch.tensor([1, 1, 1, -1, -1, -1], device=device)[:, None]
    pipe, twin = replicated(model, device, batch, fsdp=fsdp, loss_fn=square)
    check(pipe, twin, [batch], 3, square)


@with_and_without_fsdp
@pytest.mark.sweep
def test_an_expert_that_one_replica_skips_gets_its_gradient(fsdp, device):
    on_ranks(4, rare_expert, device, fsdp)


LOSSES = {
    "a count in Python": lambda out, y: ((out - y) * (y > 0)).square().sum() / (y > 0).sum().item(),
    "a target that is only summed": lambda out, y: out.square().sum() / y.abs().sum(),
    "a loop over rows": lambda out, y: sum(map(F.mse_loss, out, y)) / len(out),
    "a branch": lambda out, y: F.mse_loss(out, y) * (2 if (y > 5).any() else 1),
    "all pairs": lambda out, y: F.cross_entropy(out @ y.T, torch.arange(len(out))),
}


def awkward_losses():
    for loss_fn in LOSSES.values():
        pipe, twin = spread(Net(), data_parallel=2, loss_fn=loss_fn)
        x, y = rows(batch=8), torch.randn(8, 3, dtype=torch.float64)
        y[0, 0] = 6
        expected = loss_fn(twin(x), y)
        expected.backward()
        x, y = shard(pipe, (x, y), 5)
        assert_close(pipe.train_step(x, target=y), expected)
        assert_same_state(pipe, twin)


def test_losses_that_count_loop_or_branch_cover_the_whole_batch():
    on_ranks(2, awkward_losses)


def padded_language_model():
    from tests.zoo import CASES

    case = CASES["hf_llama"]()
    pipe, twin = spread(case.model, data_parallel=2, microbatches=2)
    ids, mask = torch.randint(1, 100, (6, 9)), torch.ones(6, 9, dtype=torch.long)
    mask[4:, 5:] = 0  # so the replicas trace different graphs
    batch = dict(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))
    for first in (3, 5):
        expected = twin(**batch).loss
        expected.backward()
        ours = dict(zip(batch, shard(pipe, batch.values(), first), strict=True))
        assert_close(pipe.train_step(**ours), expected)
        assert_same_state(pipe, twin)

    twin(**batch).loss.backward()
    own = {key: t[4:, :7] if pipe.data_rank else t[:4] for key, t in batch.items()}  # less padding
    pipe.train_step(**own)
    assert_same_state(pipe, twin)


@pytest.mark.slow
def test_replicas_may_trace_different_graphs_of_a_padded_llama():
    on_ranks(2, padded_language_model)


def lengths_and_counts():
    pipe, twin = spread(Net(), data_parallel=2, loss_fn=square)
    shards = rows("cpu", 2, 3), rows("cpu", 3, 9)
    expected = square(twin(torch.cat([each.flatten(0, 1) for each in shards])))
    expected.backward()
    assert_close(pipe.train_step(shards[pipe.data_rank]), expected)
    assert_same_state(pipe, twin)

    pipe, _ = spread(Net(), data_parallel=2, loss_fn=lambda out, count: out.sum() / count)
    with pytest.raises(ValueError, match="target differs between the replicas"):
        pipe.train_step(rows(), target=torch.tensor(3.0 + pipe.data_rank))

    model = Net()
    model.head = Layer(lambda layer, y: y.mean() if y.mean().isfinite() else y.sum())
    with pytest.raises(ValueError, match=r"head .*returns only a total"):
        spread(model, data_parallel=2, microbatches=1)[0].train_step(rows())


def test_a_mean_is_weighted_by_elements_and_an_unweighable_total_is_refused():
    on_ranks(2, lengths_and_counts)


BRANCHES = [
    lambda net, x: net.plain(x / 10 if (x > 5).any() else x),
    lambda net, x: net.plain(x / 10 if (x > 0).sum() > 40 else x),  # in neither shard alone
    lambda net, x: net.plain(x / 10 if len(x) > 5 else x),
    lambda net, x: net.plain(x / 10 if torch.tensor(5) < x.shape[0] else x),
]


def branches():
    for body in BRANCHES:
        pipe, twin = spread(Net(body), data_parallel=2, loss_fn=square)
        x = rows().abs()
        x[0, 0] = 6
        for batch, first in ((x, 3), (x, 5), (-x[1:], 2)):
            check(pipe, twin, [batch], first, square)


def test_all_replicas_take_the_whole_batchs_branch():
    on_ranks(2, branches)


def branches_on_shards_of_two_lengths():
    shards = rows("cpu", 2, 3).clamp(-3, 3), rows("cpu", 2, 5).clamp(-3, 3)
    shards[1][0, 0, 0] = 6
    for test in (
        lambda x: (x > 5).any(),
        lambda x: x.amax(-1).max() < 5,
        lambda x: (x > -5).sum() > 12 * WIDTH,  # in neither shard alone
        lambda x: 6 in x,
    ):
        model = Net(lambda net, x, test=test: net.plain(x / 10 if test(x) else x))
        pipe, twin = spread(model, data_parallel=2, loss_fn=square)
        whole = torch.cat([shard.flatten(0, 1) for shard in shards])
        expected = square(twin(whole))
        expected.backward()
        assert_close(pipe.train_step(shards[pipe.data_rank]), expected)
        assert_same_state(pipe, twin)

    for test in (
        lambda x: x.shape[1] > 4,
        lambda x: (x.sum(0) > 5).any(),
        lambda x: (x > -5).sum() == 16 * WIDTH,
    ):
        model = Net(lambda net, x, test=test: net.plain(x / 10 if test(x) else x))
        with pytest.raises(ValueError, match=r"test_data_parallel\.py:\d+.* Pad all shards alike"):
            spread(model, data_parallel=2, loss_fn=square)[0].train_step(shards[rank()])


def test_a_branch_covers_shards_of_two_lengths_unless_padding_decides_it():
    on_ranks(2, branches_on_shards_of_two_lengths)


def pinned_microbatches_stand_for_the_batch():
    model = Net()
    model.blocks[1] = Layer(lambda layer, y: y - y.mean(0))
    pipe, twin = spread(model, data_parallel=2, loss_fn=square, microbatches=1)
    halves = rows().split(3)
    expected = square(torch.cat([twin(half) for half in halves]))
    assert_close(pipe.train_step(halves[pipe.data_rank]), expected)


def test_pinned_microbatches_stand_for_the_batch():
    on_ranks(2, pinned_microbatches_stand_for_the_batch)


def weight_read_outside():
    pipe, twin = spread(Net(), data_parallel=2)
    x = rows()
    for model, batch in ((pipe, shard(pipe, [x], 3)[0]), (twin, x)):
        square(model(batch) @ model.head.weight).backward()
    assert_same_state(pipe, twin)


def test_a_weight_that_the_caller_reads_is_averaged():
    on_ranks(2, weight_read_outside)


def weight_that_reaches_the_model_indirectly():
    """As an argument, as a soft prompt does, or through a tensor computed before the step."""
    model = Net(lambda net, x, prompt: net.plain(x + prompt) * net.gain)
    model.prompt, model.log_gain = (nn.Parameter(torch.randn(()).double()) for _ in range(2))
    pipe, twin = spread(model, data_parallel=2, loss_fn=square)
    for trained in ("prompt", "log_gain"):
        x, prompts = rows(), []
        for each in (model, twin):
            each.zero_grad()
            each.gain = each.log_gain.exp() if trained == "log_gain" else 2.0
            prompts.append(each.prompt if trained == "prompt" else each.prompt.detach())
        square(twin(x, prompts[1])).backward()
        pipe.train_step(shard(pipe, [x], 3)[0], prompts[0])
        assert_same_state(pipe, twin)


def test_a_weight_that_reaches_the_model_indirectly_is_averaged():
    on_ranks(2, weight_that_reaches_the_model_indirectly)


def deferred_and_sparse():
    model = Language(tied=False)
    model.embed.sparse = True
    pipe, twin = spread(model, data_parallel=2)
    with pipe.no_sync():
        pipe.train_step(*shard(pipe, batch := tokens(), 3))
    twin(*batch).backward()
    check(pipe, twin, tokens(), 3)


def test_sparse_gradients_accumulate_under_no_sync():
    on_ranks(2, deferred_and_sparse)


def fsdp_between_steps():
    pipe, twin = replicated(Language(), "cpu", tokens(), fsdp=True)
    with torch.inference_mode():
        pipe(*tokens())
    with pipe.no_sync():
        pipe.train_step(*tokens())
    pipe.zero_grad()
    check(pipe, twin, tokens(), 3)
    with pytest.raises(RuntimeError, match=r"pipe\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_([p for p in pipe.parameters() if p.grad is not None], 1)


def test_fsdp_survives_inference_mode_and_zero_grad_and_refuses_local_clipping():
    on_ranks(2, fsdp_between_steps)


def dropout_and_batch_norm():
    model = Net(block=lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)))
    model.head = nn.Sequential(model.head, nn.Dropout(0.5))
    pipe = auto_pipeline(model, devices=["cpu"] * 4, data_parallel=2)
    output = pipe(rows() + pipe.data_rank)
    return (output == 0).tolist(), [buffer.tolist() for buffer in model.buffers()]


def test_replicas_draw_their_own_dropout_masks_and_keep_the_same_buffers():
    masks, buffers = zip(*on_ranks(4, dropout_and_batch_norm), strict=True)
    assert masks[0] == masks[2] != masks[1] == masks[3]
    assert all(found == buffers[0] for found in buffers)


def drop_a_loss(device):
    pipe, _ = spread(Language(), device, data_parallel=2, microbatches=2)
    loss = pipe(*shard(pipe, tokens(device), 3))
    (state,) = (weakref.ref(item) for item in gc.get_objects() if is_state_of(item, pipe))
    del loss
    gc.collect()
    assert state() is None


def is_state_of(item, pipe):
    return type(item) is TracedStepState and item.executable is pipe.instructions()


def test_a_loss_that_is_never_back_propagated_frees_its_activations(device):
    on_ranks(2, drop_a_loss, device)


def from_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
    pipe, twin = spread(Language(), mesh=mesh, microbatches=2)
    assert (pipe.data_rank, pipe.data_size) == (rank() // 2, 2)
    check(pipe, twin, tokens(), 4)


def test_a_device_mesh_arranges_the_ranks():
    on_ranks(4, from_a_mesh)


def refusals():
    for sizes in (dict(data_parallel=3), dict(data_parallel=2, pipeline_parallel=4)):
        with pytest.raises(ValueError, match=r"data_parallel=\d does not fit this job's 4"):
            auto_pipeline(Net(), **sizes)
    with pytest.raises(ValueError, match="fsdp=True replaces the parameters"):
        auto_pipeline(Net(), data_parallel=2, fsdp=True)
    model = Net(lambda net, x: net.plain(x) * net.plain(x).sum().item())
    pipe, _ = spread(copy.deepcopy(model), data_parallel=2, loss_fn=square)
    with pytest.raises(ValueError, match=r"test_data_parallel\.py:\d+"):
        pipe.train_step(rows())


def test_what_replicas_cannot_do_is_refused():
    on_ranks(4, refusals)
