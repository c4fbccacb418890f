"""Bad input and failing stages: a clear error, and a model that still works."""

import gc
import os
import queue
import signal
import subprocess
import sys
import threading
import traceback

import pytest
import torch
from torch import nn

from fxpipe import auto_pipeline
from fxpipe.runtime.verify import Mismatch
from tests.compare import assert_close, check_step, on, split, square
from tests.models import VOCAB, WIDTH, Language, Layer, Net, itself, rows, tokens


def test_the_plan_asks_for_a_batch_and_then_fits_a_terminal():
    pipe = auto_pipeline(Net(), loss_fn=square, devices=["cpu"] * 2)
    assert "a batch or an example" in str(pipe.plan)
    with pytest.raises(RuntimeError, match="a batch or an example"):
        pipe.export("nowhere")
    pipe.train_step(rows())
    assert max(map(len, str(pipe.plan).splitlines())) <= 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_at": "block.2"}, "Did you mean 'blocks.2'"),
        ({"split_at": "blocks.0"}, "where the model begins"),
        ({"split_at": ["blocks.1", "blocks.2"]}, "too many for 2 devices"),
        ({"devices": ["cpu"] * 40}, "at most . stages"),
        ({"devices": 0}, "at least 1"),
        ({"devices": ["cuda:99"]}, "not on this machine"),
        ({"devices": "8xH100"}, "make_plan"),
        ({"microbatches": 0}, "microbatches=0"),
        ({"schedule": "1f2b"}, "1f1b"),
        ({"batch_axes": {"y": 0}}, "batch_axes names 'y'"),
    ],
)
def test_bad_options_leave_the_model_usable(options, message):
    model, x = Net(), rows()
    before = model(x)
    with pytest.raises(ValueError, match=message):
        auto_pipeline(model, **{"devices": ["cpu"] * 2} | options)(x)
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("first", [True, False])
def test_inputs_that_disagree_on_the_batch_size(first, device):
    pipe, twin = split(Language(), device, microbatches=2)
    ids, labels = tokens(device)
    if not first:
        check_step(pipe, twin, ids, labels, loss_fn=itself)
    with pytest.raises(ValueError, match=r"batch size: ids is \[6, 16\], labels is \[4, 16\]"):
        pipe.train_step(ids, labels[:4])
    check_step(pipe, twin, ids, labels, loss_fn=itself)
    assert pipe.plan.microbatches == 2


def test_a_missing_loss_or_target():
    with pytest.raises(TypeError, match="Nothing takes the target"):
        split(nn.Sequential(*Net().blocks))[0].train_step(rows(), target=rows())
    with pytest.raises(ValueError, match="loss_fn"):
        auto_pipeline(Net()).train_step(rows())
    with pytest.raises(TypeError, match="target="):
        auto_pipeline(Net(), loss_fn=nn.MSELoss()).train_step(rows())


def test_an_error_in_a_stage_shows_the_users_line():
    pipe, twin = split(Language(), microbatches=3)
    ids, labels = tokens()
    with pytest.raises(IndexError) as caught:
        pipe.train_step(ids + VOCAB, labels)
    assert "x = self.embed(ids)" in "".join(traceback.format_exception(caught.value))
    check_step(pipe, twin, ids, labels, loss_fn=itself)


def test_a_failed_step_leaves_earlier_gradients_as_they_were():
    pipe, twin = split(Language(), microbatches=6, schedule="1f1b")
    ids, labels = tokens()
    check_step(pipe, twin, ids, labels, loss_fn=itself)
    with pytest.raises(IndexError):
        pipe.train_step(torch.cat([ids[:-1], ids[-1:] + VOCAB]), labels)
    check_step(pipe, twin, ids, labels, loss_fn=itself)


def waiting_model(wait):
    """The third layer calls `wait` on a worker, and only there."""

    def body(layer, x):
        x.sum(-1).tolist()
        if threading.current_thread().name.startswith("fxpipe"):
            wait()
        return x

    model = Net()
    model.blocks[2] = Layer(body)
    return model


def test_ctrl_c_interrupts_a_stage_that_never_ends():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    hang = threading.Event()

    def wait():
        if hang.is_set():
            os.kill(os.getpid(), signal.SIGINT)
        while hang.is_set():
            pass

    pipe, twin = split(waiting_model(wait), loss_fn=square, microbatches=2)
    hang.set()
    with pytest.raises(KeyboardInterrupt):
        pipe.train_step(rows())
    hang.clear()
    check_step(pipe, twin, rows())


def test_a_silent_stage_times_out():
    release = threading.Event()
    pipe, _ = split(waiting_model(release.wait), loss_fn=square, timeout=0.3)
    with pytest.raises(TimeoutError, match="heard nothing from rank"):
        pipe.train_step(rows())
    check_step(*split(Net(), loss_fn=square), rows())  # tracing works while that stage hangs
    release.set()


def test_stages_really_overlap():
    """Stage 0's second micro-batch meets stage 1's first, or the barrier breaks."""
    barrier = threading.Barrier(2, timeout=20)

    def meet_at(turn):
        calls = queue.SimpleQueue()  # unlike a list, it is not taken for the module's state

        def body(layer, x):
            x.sum(-1).tolist()
            if threading.current_thread().name.startswith("fxpipe"):
                calls.put(None)
                if calls.qsize() == turn:
                    barrier.wait()
            return x

        return Layer(body)

    model = Net()
    model.blocks[0], model.blocks[2] = meet_at(2), meet_at(1)
    options = {"split_at": "blocks.2", "microbatches": 2, "schedule": "1f1b"}
    auto_pipeline(model, devices=["cpu"] * 2, loss_fn=square, **options).train_step(rows())
    assert not barrier.broken


def test_workers_end_with_their_pipeline():
    before, cores = set(threading.enumerate()), torch.get_num_threads()
    pipe = auto_pipeline(Net(), devices=["cpu"] * 2, loss_fn=square)
    pipe.train_step(rows())
    workers = set(threading.enumerate()) - before
    del pipe
    gc.collect()
    for worker in workers:
        worker.join(20)
    assert len(workers) == 2 and not any(worker.is_alive() for worker in workers)
    assert torch.get_num_threads() == cores


def normalising():
    return Net(
        block=lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(), nn.BatchNorm1d(WIDTH))
    )


def test_verify_changes_nothing(device):
    pipe, _ = split(normalising(), device, loss_fn=square)
    x = rows(device)
    pipe.train_step(x)

    def everything():
        tensors = *pipe.state_dict().values(), *(p.grad for p in pipe.parameters())
        return [tensor.clone() for tensor in (*tensors, torch.get_rng_state())]

    before = everything()
    assert pipe.verify(x).gradients == len(list(pipe.parameters()))
    assert_close(everything(), before, tolerance=1e-300)


def test_verify_names_the_first_module_that_differs(device):
    pipe, _ = split(normalising(), device, loss_fn=square, microbatches=2)
    with pytest.raises(Mismatch, match=r"in blocks\.0\.2: its output"):
        pipe.verify(rows(device))


def test_verify_allows_for_a_model_that_magnifies_rounding_but_not_for_a_fault(device):
    """The pipeline rounds a spelt-out GELU once, and the model at every step."""

    def magnify(layer, y):
        return (200 * (0.5 * y * (1 + torch.erf(y * 0.5**0.5)))).sin()

    model, x = Net(block=lambda: Layer(magnify)).bfloat16(), rows(device).bfloat16()
    report = split(model, device, loss_fn=square, microbatches=2)[0].verify(x)
    assert report.largest_error > 0.1 and "verify in float32" in str(report)
    assert all(parameter.dtype == torch.bfloat16 for parameter in model.parameters())

    pipe, _ = split(normalising().bfloat16(), device, loss_fn=square, microbatches=2)
    with pytest.raises(Mismatch, match=r"in blocks\.0\.2: its output"):
        pipe.verify(x)


def test_a_whole_step_runs_through_the_triton_kernels():
    pytest.importorskip("triton")
    script = """
import torch
from fxpipe import kernels
from tests.compare import check_call, check_step, on, split, square
from tests.models import Net, rows
model = Net(lambda net, x: net.plain(x.transpose(0, 1)).transpose(0, 1))
pipe, twin = split(model, "cpu", 2, loss_fn=square, microbatches=2, batch_axes={"arg0": 1})
check_step(pipe, twin, rows("cpu", 3, 5))
check_call(pipe, twin, rows("cpu", 3, 5))
assert kernels.launch_count() >= 9, kernels.launch_count()
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "name",
    [
        "hf_gpt2",
        "hf_llama",
        "topk_moe",
        "branch_in_root",
        "no_grad_and_buffer",
        "lstm",
        "tv_resnet",
        "numpy_in_forward",
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_ranks_on_different_kinds_of_device(name, order):
    from tests.zoo import CASES

    case, twin = CASES[name](), CASES[name]().model
    dtype = torch.float64 if case.batch_coupled else torch.float32  # batch norm magnifies rounding
    case.model.to(dtype), twin.to(dtype)
    devices = ["cpu", f"{torch.accelerator.current_accelerator().type}:0"][::order]
    count = None if case.batch_coupled else 2
    pipe = auto_pipeline(case.model, devices=devices, loss_fn=case.loss, microbatches=count)
    args, kwargs = on("cpu", case.inputs(4), dtype)
    for _ in range(2):
        check_step(pipe, twin, *args, loss_fn=case.loss, **kwargs)
    assert {p.device for p in pipe.parameters()} == set(map(torch.device, devices))
