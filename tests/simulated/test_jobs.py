"""Fine-tuning a small GPT-2 on four simulated devices, in threads and in processes.

Each job is compared with the unsplit model on the CPU, and fails if any detector fires.
"""

import copy
import functools
import pickle
from unittest.mock import patch

import pytest
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import fxpipe
from fxpipe import auto_pipeline
from fxpipe.comm.world import process_count
from fxpipe.ops import tokens
from fxpipe.partition.schedule.named import schedule_names
from tests import simulated
from tests.compare import assert_close, assert_same_state, assert_same_weights, on, square
from tests.models import Layer, Net, rows
from tests.simulated.pools import on_simulated, on_simulated_ranks

VOCABULARY, LENGTHS = 1024, (24, 19, 24, 7, 13, 22, 5, 16)


def in_threads(function, *args, **kwargs):
    return [on_simulated(function, *args, **kwargs)]


def in_processes(function, *args, **kwargs):
    return on_simulated_ranks(4, function, *args, **kwargs)


either_way = pytest.mark.parametrize("run", [in_threads, in_processes])


def gpt2():
    """Its tied head is large enough for tokens to be skipped."""
    sizes = dict(vocab_size=VOCABULARY, n_embd=64, n_layer=4, n_head=2, n_positions=64)
    quiet = dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(GPT2Config(**sizes, **quiet)).train()


def batch(lengths=LENGTHS):
    ids = torch.randint(1, VOCABULARY, (len(lengths), max(lengths)))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return dict(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))


def shard(pipe, whole, device=None):
    own = {name: t.tensor_split(pipe.data_size)[pipe.data_rank] for name, t in whole.items()}
    return on(device or simulated.own_device(), own)


def pipelined(**options):
    model = gpt2()
    twin = copy.deepcopy(model)
    if "data_parallel" in options or "tensor_parallel" in options:
        options["example_kwargs"] = batch(LENGTHS[: 8 // options.get("data_parallel", 1)])
    if "tensor_parallel" in options:
        options["tp_plan"] = {"*.mlp.c_fc": "colwise", "*.mlp.c_proj": "rowwise"}
    return auto_pipeline(model, **{"microbatches": 4} | options), twin


def train(pipe, twin, optimizers, steps=2):
    for _ in range(steps):
        whole = batch()
        expected = twin(**whole).loss
        expected.backward()
        assert_close(pipe.train_step(**shard(pipe, whole)), expected)
        assert_same_state(pipe, twin)
        assert_close(pipe.clip_grad_norm_(0.5), nn.utils.clip_grad_norm_(twin.parameters(), 0.5))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def adam(*models):
    """With a large epsilon, so that a gradient which is all rounding moves nothing."""
    return [torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3) for model in models]


def whole_demo(folder):
    """As the demo does it: default options, batches on the CPU, evaluation, and an export."""
    model = gpt2()
    twin, pipe = copy.deepcopy(model), auto_pipeline(model)
    optimizers = adam(pipe, twin)
    for lengths in (LENGTHS, (9,) * 8, (17, 3, 8, 8, 12, 16, 2, 5)):
        whole = batch(lengths)
        twin(**whole).loss.backward()
        pipe.train_step(**whole)
        assert_same_state(pipe, twin)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        assert_close(pipe.eval()(**whole).logits, twin.eval()(**whole).logits)
    assert (pipe.export(folder) / "__init__.py").exists()
    return {str(parameter.device) for parameter in pipe.parameters()}


@pytest.mark.slow
@either_way
def test_the_demo_uses_every_device(run, tmp_path):
    assert set().union(*run(whole_demo, tmp_path / "stages")) == set(simulated.DEVICES)


def every_schedule():
    for index, name in enumerate(name for name in schedule_names() if name != "forward"):
        pipe, twin = pipelined(schedule=name, recompute=index % 2 == 1)
        train(pipe, twin, adam(pipe, twin), steps=1)


@pytest.mark.slow
@either_way
def test_every_schedule_and_recomputation(run):
    run(every_schedule)


def load_save_resume_verify_generate(folder):
    twin = gpt2()
    if process_count() == 1 or simulated.own_device().index == 0:
        twin.save_pretrained(folder / "start")

    def from_meta(**options):
        with torch.device("meta"):
            model = gpt2()
        return auto_pipeline(model, weights=folder / "start", microbatches=2, **options)

    auto_pipeline(Net())  # all ranks meet here, so the folder is complete
    pipe = from_meta(example_kwargs=batch())
    ours, theirs = adam(pipe, twin)
    train(pipe, twin, [ours, theirs], steps=1)
    pipe.save(folder / "checkpoint", ours)
    pipe = from_meta(example_kwargs=batch(), schedule="zb-v")
    (ours,) = adam(pipe)
    pipe.load(folder / "checkpoint", ours)
    train(pipe, twin, [ours, theirs], steps=1)
    assert_same_weights(pipe, twin)

    assert pipe.verify(**shard(pipe, batch())).gradients == len(list(twin.parameters()))
    prompt, options = batch((6, 6))["input_ids"], dict(max_new_tokens=4, do_sample=False)
    found = pipe.eval().generate(prompt.to(simulated.own_device()), **options)
    assert torch.equal(found.cpu(), twin.eval().generate(prompt, **options))


@pytest.mark.slow
@either_way
def test_meta_loading_checkpoints_verify_and_generate(run, tmp_path):
    run(load_save_resume_verify_generate, tmp_path)


def steady_step(pipe, where=None, scaled=False):
    """The host waits of a warm step, and how many messages of each purpose it sends to a peer."""
    scale = fxpipe.GradScaler() if scaled else 1.0
    pipe.train_step(**shard(pipe, batch(), where), loss_scale=scale)
    inputs, pickled = shard(pipe, batch(), where), []

    def dumps(item, real=pickle.dumps):
        pickled.append(real(item))
        return pickled[-1]

    with pipe.log_communication() as log, simulated.watch() as report, patch("pickle.dumps", dumps):
        pipe.train_step(**inputs, loss_scale=scale)
    assert not any(b"numpy" in data or b"_rebuild_tensor" in data for data in pickled)
    sent = {}
    for entry in log.entries:
        sent[entry.operation] = max(sent.get(entry.operation, 0), entry.calls)
    return [f"{wait.text} at {wait.line}" for wait in report.host_waits], sent


LAYOUTS = {
    "pipeline": {},
    "replicas": dict(data_parallel=2),
    "fsdp": dict(data_parallel=2, fsdp=True),
    "tensor": dict(tensor_parallel=2),
}
VARIANTS = {"plain": {}, "batch on the CPU": dict(where="cpu"), "scaled": dict(scaled=True)}


def fine_tune(layout):
    """The devices of the weights, and each variant's steady step, after two checked steps."""
    pipe, twin = pipelined(**LAYOUTS[layout])
    train(pipe, twin, adam(pipe, twin))
    assert_same_weights(pipe, twin)
    names = VARIANTS if layout == "pipeline" else ["plain"]
    steps = {name: steady_step(pipe, **VARIANTS[name]) for name in names}
    return {str(parameter.device) for parameter in pipe.parameters()}, steps


@functools.cache
def fine_tuned(run, layout):
    """What `fine_tune` returns on each rank. Several tests read one job."""
    return run(fine_tune, layout)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["replicas", "fsdp", "tensor"])
def test_replicas_fsdp_and_tensor_parallelism(layout):
    found = [devices for devices, _ in fine_tuned(in_processes, layout)]
    assert found == [{device} for device in simulated.DEVICES]


@either_way
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.sweep
def test_a_steady_step_waits_for_its_device_once(run, variant):
    for _, steps in fine_tuned(run, "pipeline"):
        waits, _ = steps[variant]
        assert len(waits) <= 1, waits


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sweep
def test_a_steady_step_has_one_round_of_control_messages_and_then_commits(layout):
    for _, steps in fine_tuned(in_processes, layout):
        waits, sent = steps["plain"]
        assert len(waits) <= 1, waits
        assert sent["send control"] == 1
        assert sent["send commit"] == (2 if layout == "fsdp" else 1)


def skips_many_tokens():
    """Enough padding for an accelerator to pack, which uploads indices for each micro-batch."""
    pipe, twin = pipelined(microbatches=2)
    for _ in range(2):
        whole = batch((64, *[3] * 11) * 2)
        twin(**whole).loss.backward()
        inputs = shard(pipe, whole)
        with patch.object(tokens, "move", wraps=tokens.move) as upload, simulated.watch() as report:
            pipe.train_step(**inputs)
    assert_same_state(pipe, twin)
    return upload.call_count, len(report.host_waits)


@pytest.mark.slow
def test_packing_tokens_adds_no_wait():
    uploads, waits = on_simulated(skips_many_tokens)
    assert uploads and waits == 1


def guarded(net, x):
    x = x if x.isfinite().all() else x.nan_to_num()
    return net.plain(x / 2 if x.abs().max() > 100 else x)


def own_branches():
    model = Net(guarded)
    twin, pipe = copy.deepcopy(model), auto_pipeline(model, loss_fn=square, microbatches=2)
    for x in (rows(), rows() * 1000, rows(), rows()):
        square(twin(x)).backward()
        x = x.to(simulated.own_device())
        with simulated.watch() as report:
            pipe.train_step(x)
        assert_same_state(pipe, twin)
    return len(report.host_waits)


@either_way
def test_a_models_own_branches_share_that_wait(run):
    assert set(run(own_branches)) == {1}


def looks_up_what_it_has_checked(net, x, ids):
    if ids.max() >= 3:
        ids = ids.clamp(max=2)
    return net.plain(x * 2 if net.table[ids].sum() > 0 else x)


def guard_that_protects_an_index():
    model = Net(looks_up_what_it_has_checked)
    model.register_buffer("table", torch.ones(3))
    twin, pipe = copy.deepcopy(model), auto_pipeline(model, loss_fn=square)
    for ids in (torch.tensor([0, 1, 2]), torch.tensor([0, 1, 7])):
        square(twin(x := rows(), ids)).backward()
        pipe.train_step(*on(simulated.own_device(), (x, ids)))
        assert_same_state(pipe, twin)


def test_nothing_that_could_fault_runs_ahead_of_its_guard():
    on_simulated(guard_that_protects_an_index)


def launches_kernels():
    """In stages, in the tail, in verify, in generate, and in a model that cannot be traced."""
    model = gpt2()
    for block in model.transformer.h:
        block.mlp.act.register_forward_hook(lambda module, args, out: simulated.launch(out))
    pipe = auto_pipeline(model, microbatches=2)
    inputs = shard(pipe, batch())
    pipe.train_step(**inputs)
    pipe.verify(**inputs)
    pipe.eval().generate(inputs["input_ids"][:1], max_new_tokens=2)

    x = rows(simulated.own_device())
    auto_pipeline(Net(), loss_fn=lambda y: simulated.launch(y @ y.T).mean()).train_step(x)

    def untraceable(net, x):
        y = net.plain(x)
        return simulated.launch(y if y.sum().item() > 0 else -y)

    model = Net(untraceable, lambda: Layer(lambda layer, y: simulated.launch(y)))
    auto_pipeline(model, loss_fn=square).train_step(x)
    return torch.accelerator.current_device_index()


@pytest.mark.slow
def test_a_models_own_kernels_launch_on_the_device_of_their_tensors():
    assert on_simulated(launches_kernels) == 0


@pytest.mark.slow
def test_a_models_own_kernels_launch_on_each_ranks_device():
    assert in_processes(launches_kernels) == [0, 1, 2, 3]
