"""The worker threads overlap, stop when told to, and end with their pipeline."""

import gc
import multiprocessing
import os
import queue
import signal
import threading

import pytest
import torch

from fxpipe import auto_pipeline
from tests.compare import check_step, on, split, square
from tests.models import Layer, Net, rows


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


def test_a_forked_child_gets_an_error():
    pipe, twin = split(Net(), loss_fn=square)
    check_step(pipe, twin, rows())

    def child():
        with pytest.raises(RuntimeError, match="survive a fork"):
            pipe.train_step(rows())

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    check_step(pipe, twin, rows())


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
