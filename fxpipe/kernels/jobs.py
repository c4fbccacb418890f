"""Decides which of a call's jobs share a kernel launch and which are left to torch."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from fxpipe.kernels.launch import INTERPRETED, KernelLaunch, has_kernel
from fxpipe.kernels.signature import CopyInput, StridedSpec
from fxpipe.kernels.table import StridedCopy, can_cast

# Measured on an H100. The kernel pays off from this `torch_cost` on,
BREAK_EVEN = 2
BREAK_EVEN_WITH_AUTOGRAD = 10
LARGE_BYTES = 32 * 2**20  # or where the GPU's time hides the host's.


@dataclass(frozen=True)
class CopyJob(ABC):
    """Work that goes wholly to the kernel or wholly to torch, such as splitting one tensor."""

    sources: tuple[CopyInput, ...]
    outputs: tuple[StridedSpec, ...]

    @property
    def device(self) -> torch.device:
        return self.sources[0].device

    @property
    def tracked(self) -> bool:
        return any(source.tracked for source in self.sources)

    @abstractmethod
    def copies(self, first_input: int, first_output: int) -> Iterable[StridedCopy]:
        """The work as the kernel sees it, given the slots of the job's tensors."""

    @abstractmethod
    def with_torch(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The same work as torch operations."""

    @abstractmethod
    def torch_cost(self) -> int:
        """The host's time in `with_torch`, roughly, as a number of calls to `torch.cat`."""


Grads = Sequence[Tensor | None]
Backward = Callable[[Sequence[Any], Sequence[Grads]], Grads]


class JobDispatcher:
    """Runs jobs on their inputs, laid end to end, and gives each job's outputs.

    `backward` takes some of the jobs and the gradients of each one's outputs, and gives the
    gradients of all their inputs.
    """

    def __init__(self, jobs: Sequence[CopyJob], backward: Backward) -> None:
        inputs = spans(len(job.sources) for job in jobs)
        by_device = defaultdict(list)
        for number, job in enumerate(jobs):
            if suits_kernel(job):
                by_device[job.device].append(number)

        self.size = len(jobs)
        self.batches = []
        rest = {number for number, job in enumerate(jobs) if job.outputs}
        for numbers in by_device.values():
            chosen = [jobs[number] for number in numbers]
            if pays_off(chosen):
                picks = [i for n in numbers for i in range(inputs[n].start, inputs[n].stop)]
                self.batches.append((_Batch(chosen, backward), numbers, picks))
                rest.difference_update(numbers)
        self.rest = [(number, jobs[number], inputs[number]) for number in sorted(rest)]

        # The launch, if there is no more to the call than that.
        self.lone_launch = None
        for batch, numbers, _ in self.batches:
            if len(numbers) == len(jobs) and not batch.tracked:
                self.lone_launch = batch.launch

    def __call__(self, tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        results: list[Sequence[Tensor]] = [()] * self.size
        for batch, numbers, picks in self.batches:
            inputs = tensors if len(picks) == len(tensors) else [tensors[i] for i in picks]
            outputs = _Tracked.apply(batch, *inputs) if batch.tracked else batch.launch(inputs)
            for number, span in zip(numbers, batch.spans, strict=True):
                results[number] = outputs[span]
        for number, job, span in self.rest:
            results[number] = job.with_torch(tensors[span])
        return results


def suits_kernel(job: CopyJob) -> bool:
    """Whether the job has bytes to move, and the kernel is able to move them."""
    readable = all(source.raw and source.device == job.device for source in job.sources)
    if not (readable and has_kernel(job.device)):
        return False
    pairs = {(s.spec.dtype, t.spec.dtype) for s, t in job.copies(0, 0) if s.spec.numel}
    return bool(pairs) and all(can_cast(*pair) for pair in pairs)


def pays_off(jobs: Sequence[CopyJob]) -> bool:
    """Whether one launch for these jobs beats torch. The interpreter is there to be exercised."""
    needed = BREAK_EVEN_WITH_AUTOGRAD if any(job.tracked for job in jobs) else BREAK_EVEN
    large = sum(spec.nbytes for job in jobs for spec in job.outputs) >= LARGE_BYTES
    return INTERPRETED or large or sum(job.torch_cost() for job in jobs) >= needed


def fuse(jobs: Sequence[CopyJob]) -> KernelLaunch:
    """One launch that does all these jobs."""
    first_input, first_output = 0, sum(len(job.sources) for job in jobs)
    copies: list[StridedCopy] = []
    for job in jobs:
        copies += (c for c in job.copies(first_input, first_output) if c.source.spec.numel)
        first_input += len(job.sources)
        first_output += len(job.outputs)
    outputs = tuple(spec for job in jobs for spec in job.outputs)
    return KernelLaunch(jobs[0].device, outputs, tuple(copies))


def spans(lengths: Iterable[int]) -> list[slice]:
    """Consecutive slices of these lengths."""
    return [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


class _Batch:
    """Jobs that share a launch, and so a node of the autograd graph."""

    def __init__(self, jobs: Sequence[CopyJob], backward: Backward) -> None:
        self.jobs = jobs
        self.backward = backward
        self.launch = fuse(jobs)
        self.spans = spans(len(job.outputs) for job in jobs)
        self.tracked = any(job.tracked for job in jobs)
        self.untracked = [s for job, s in zip(jobs, self.spans, strict=True) if not job.tracked]


class _Tracked(torch.autograd.Function):
    """A batch's launch as an autograd function."""

    @staticmethod
    def forward(ctx: Any, batch: _Batch, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = batch.launch(inputs)
        ctx.batch = batch
        ctx.set_materialize_grads(False)  # An unused output must leave `.grad` None, as in torch.
        ctx.mark_non_differentiable(*(out for span in batch.untracked for out in outputs[span]))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        batch = ctx.batch
        return None, *batch.backward(batch.jobs, [grads[span] for span in batch.spans])
