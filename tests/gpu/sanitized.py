"""Runs steps under torch's CUDA sanitizer. It cannot be turned off again, so this is a script."""

import threading
from unittest import mock

import pytest
import torch
from torch.cuda import _sanitizer  # importing it starts the tracing of streams and events

from fxpipe import auto_pipeline
from fxpipe._torch import compat
from fxpipe.runtime.runners import threads as thread_runner
from tests.gpu.support import gpt2, text

GPU = "cuda:0"
lock = threading.RLock()  # the sanitizer's bookkeeping is not thread-safe
kept = []  # it never forgets a view's address, and would take reuse of that memory for a race
threads = set()  # that it has watched


class Sanitized(compat.TorchDispatchMode):
    """One thread's way into the sanitizer, whose own mode covers a single thread."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with lock:
            result = _sanitizer.cuda_sanitizer.dispatch.__torch_dispatch__(op, types, args, kwargs)
            kept.append((args, kwargs, result))
            threads.add(threading.current_thread().name)
        return result


def check_steps(schedule):
    options = dict(devices=[GPU] * 2, microbatches=4, schedule=schedule, copy_at_cuts=True)
    pipe, batch = auto_pipeline(gpt2(depth=4, dropout=0.1), **options), text(GPU)
    pipe.train_step(**batch)  # tracing and planning have modes of their own
    pipe(**batch).loss.backward()
    optimizer, execute = torch.optim.SGD(pipe.parameters(), lr=0.1), thread_runner.execute

    def sanitized(*args):
        with Sanitized():
            execute(*args)

    threads.clear()
    with mock.patch.object(thread_runner, "execute", sanitized), Sanitized():
        pipe.train_step(**batch)
        optimizer.step()
        pipe(**batch).loss.backward()
        optimizer.step()
    assert {"fxpipe-0", "fxpipe-1"} <= threads


def check_that_a_race_is_seen():
    with Sanitized():
        x = torch.zeros(8, device=GPU)
        with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(_sanitizer.CUDASanitizerErrors):
            x.add_(1)


if __name__ == "__main__":
    torch.manual_seed(0)
    for schedule in ("1f1b", "zb-v"):
        check_steps(schedule)
    check_that_a_race_is_seen()
    print("no race")
