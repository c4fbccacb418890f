"""Checks that the processes were given the same model and batch, and says how they differ."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_arg

from fxpipe._torch import rng
from fxpipe._torch.devices import Readback
from fxpipe._torch.remote_parameters import has_values, is_remote
from fxpipe.comm import MessageSpec
from fxpipe.comm.backend import contiguous_spec, raw_bytes
from fxpipe.comm.distributed_group import DistributedGroup
from fxpipe.comm.group import Group
from fxpipe.comm.world import Disagreement
from fxpipe.ir.graph import info, is_random_node
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.program import Program
from fxpipe.ir.pytree import PLAIN, format_path
from fxpipe.partition.plan import Plan
from fxpipe.storage.named_tensors import named_tensors

_WIDTH = 1021  # a prime, so that rows of a batch seldom line up with rows of a fold
_ROUNDING = 0.01  # of a gradient's norm: two devices may add in different orders


class TensorDigests:
    """A checksum for each tensor, which changes with any value, and with their order.

    A large tensor is reduced on its device, and all reach the host in one wait of `readback`.
    """

    def __init__(self, tensors: Iterable[Tensor], readback: Readback) -> None:
        self._readback = readback
        self._folds = [readback.start(_fold(tensor)) for tensor in tensors]

    @cached_property
    def values(self) -> list[int]:
        self._readback.wait()
        return [zlib.crc32(fold.numpy().data) for fold in self._folds]


def _fold(tensor: Tensor) -> Tensor:
    """A tensor's bytes. A large one is seen as a matrix, and gives its row and column sums."""
    if tensor.is_nested or tensor.layout != torch.strided:
        tensor = torch.nested.to_padded_tensor(tensor, 0) if tensor.is_nested else tensor.to_dense()
    data = raw_bytes(tensor)
    if (end := data.numel() // (8 * _WIDTH) * 8 * _WIDTH) > 2**16:
        aligned = data[:end] if data.storage_offset() % 8 == 0 else data[:end].clone()
        words = aligned.view(torch.int64).view(-1, _WIDTH)
        data = torch.cat([raw_bytes(words.sum(0)), raw_bytes(words.sum(1)), data[end:]])
    return data


def text_digest(item: Any) -> int:
    """A checksum of an object's `repr`."""
    return zlib.crc32(repr(item).encode(errors="backslashreplace"))


def batch_contents(inputs: Inputs, digests: Sequence[int]) -> list[Any]:
    """What must be equal on all ranks: an entry for each tensor, and then each other argument."""
    contents: list[Any] = [
        (str(tensor.dtype), () if tensor.is_nested else list(tensor.shape), digest)
        for tensor, digest in zip(inputs.tensors, digests, strict=True)
    ]
    for item in inputs.constants.values():
        plain = item if isinstance(item, PLAIN) else type(item).__name__
        contents.append(text_digest(item.tolist()) if isinstance(item, np.ndarray) else plain)
    return contents


def batch_digest(inputs: Inputs) -> int:
    return text_digest(batch_contents(inputs, TensorDigests(inputs.tensors, Readback()).values))


def explain_batches(group: Group, inputs: Inputs, contents: list[Any]) -> None:
    """Raises an error that says how the group's batches differ, given their `batch_contents`."""
    names = [*inputs.names, *(format_path(path[1:]) or "target" for path in inputs.constants)]
    ours = list(zip(names, contents, strict=True))
    ranks = group.ranks
    rank, (name, first), (other_name, other) = _first_difference(
        group.all_gather_object("compares batches", ours), ranks, ("nothing", None)
    )
    if name != other_name:
        difference = f"one has {name} where the other has {other_name}"
    elif not (isinstance(first, tuple) and isinstance(other, tuple)):
        difference = f"argument {name} is {first!r:.80} on one and {other!r:.80} on the other"
    elif first[:2] != other[:2]:
        difference = f"{name} is {first[1]} of {first[0]} on one and {other[1]} of {other[0]}"
    else:
        difference = f"{name} has other values"
    raise Disagreement(
        f"Ranks {ranks[0]} and {rank} were given different batches: {difference}. The ranks of one "
        "pipeline must pass the same batch. An unseeded shuffle is the usual cause: call "
        "torch.manual_seed with one number on every rank, and shard the data only by "
        "pipe.data_rank and pipe.data_size."
    )


def _first_difference(lists: Sequence[Sequence[Any]], ranks: Sequence[int], nothing: Any) -> Any:
    """The first rank whose list differs from the first list, and the two entries; or None.

    `nothing` is the entry of a list that has ended.
    """
    for rank, theirs in zip(ranks, lists, strict=True):
        for first, other in zip_longest(lists[0], theirs, fillvalue=nothing):
            if repr(first) != repr(other):
                return rank, first, other
    return None


def program_digest(program: Program) -> int:
    """A checksum of all that decides a step's messages, and the numbers that it computes with.

    What each rank computes for itself counts in any order, since a loop over a set of strings takes
    another order in each process. Such a node is known by what it computes, and not by its name.
    """
    known: dict[Node, int] = {}

    def describe(node: Node, name: str) -> int:
        arguments = map_arg((node.args, node.kwargs), lambda source: known.get(source, source.name))
        line = name, arguments, info(node).value, program.batching.layouts.get(node)
        return text_digest(re.sub(r" at 0x\w+", "", repr(line)))

    own = [program.prologue, *(recipe.nodes for recipe in program.recipes.values())]
    for node in sorted({node for part in own for node in part}):
        name = node.name if node.op == "placeholder" else re.sub(r"_\d+$", "", node.name)
        known[node] = describe(node, f"{name} {info(node).serial if is_random_node(node) else ''}")
    shared = *program.units, program.tail, program.results
    return text_digest(
        (
            sorted(sorted(known[node] for node in part) for part in own),
            [[known.get(node) or describe(node, node.name) for node in part] for part in shared],
        )
    )


def check_programs(programs: Sequence[Any], ranks: Sequence[int]) -> None:
    """Raises unless the ranks have traced the same program, given a digest from each."""
    for rank, program in zip(ranks, programs, strict=True):
        if program != programs[0]:
            raise Disagreement(
                f"The model computes something else on rank {rank} than on rank {ranks[0]}. Every "
                "rank needs the same model, attributes, hooks and loss_fn, must call train(), "
                "eval(), no_grad() and autocast() alike, and must seed any generator of its own."
            )


def generators_digest(device: torch.device) -> int:
    """A checksum of the global random generators: Python's, NumPy's and torch's."""
    state = rng.get_state([device])
    tensors = state["torch"], *(saved for _, saved in state["devices"])
    numbers = hash(state["python"][1]), hash(tuple(state["numpy"][1])), state["numpy"][2:]
    return text_digest((numbers, state["python"][2], [zlib.crc32(t.numpy().data) for t in tensors]))


@lru_cache(64)
def plan_digest(plan: Plan) -> int:
    return text_digest((plan.actions, [stage.start for stage in plan.stages]))


def gradient_fingerprints(grads: Sequence[Tensor | None]) -> list[Any]:
    """For each gradient, its norm and a few projections that depend on the order of its values."""
    readback = Readback()
    found = [None if grad is None else readback.start(_project(grad)) for grad in grads]
    readback.wait()
    return [None if numbers is None else numbers.tolist() for numbers in found]


def _project(grad: Tensor) -> Tensor:
    """Sums a gradient into a short vector. Returns its norm, and three fixed projections of it."""
    flat = (torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad).flatten()
    end = len(flat) // _WIDTH * _WIDTH
    fold = torch.cat([flat[:end].view(-1, _WIDTH).sum(0, dtype=torch.float32), flat[end:].float()])
    phases = torch.arange(1, len(fold) + 1, device=fold.device).square()
    directions = (0.7 + 0.6 * torch.arange(3, device=fold.device)[:, None]).mul(phases).cos()
    return torch.cat([fold.norm()[None], (directions * fold).sum(1)])


def check_gradient_fingerprints(fingerprints: Sequence[list[Any]], ranks: Sequence[int]) -> None:
    """Raises unless the ranks' `gradient_fingerprints` are equal, to rounding."""

    def alike(first: Any, other: Any) -> bool:
        if first is None or other is None:
            return first is other
        if not math.isfinite(first[0] + other[0]):  # an overflow, which a loss scaler will find
            return True
        return all(abs(a - b) <= _ROUNDING * first[0] for a, b in zip(first, other, strict=True))

    for rank, theirs in zip(ranks, fingerprints, strict=True):
        if len(theirs) != len(fingerprints[0]) or not all(map(alike, fingerprints[0], theirs)):
            raise Disagreement(
                f"Ranks {ranks[0]} and {rank} are back-propagating different losses. Every rank "
                "must compute the same loss from the pipeline's output, with the same targets. An "
                "unseeded shuffle is the usual cause."
            )


def initial_tensors(model: nn.Module, loss_fn: Any) -> dict[str, Tensor]:
    """The tensors that must be equal on every rank when a pipeline is made."""
    tensors = named_tensors(model)
    if isinstance(loss_fn, nn.Module):
        tensors |= {f"loss_fn.{name}": tensor for name, tensor in named_tensors(loss_fn).items()}
    if name := next((name for name, tensor in tensors.items() if is_remote(tensor)), None):
        raise ValueError(
            f"The model is split already, and {name} is on another rank. Build the model again, "
            "and load the first pipeline's full_state_dict() into it."
        )
    return {name: tensor for name, tensor in tensors.items() if is_comparable(tensor)}


def is_comparable(tensor: Tensor) -> bool:
    """Whether the ranks compare a tensor. Lazy and sparse ones are left alone."""
    return not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided


def describe_weights(tensors: Mapping[str, Tensor]) -> list[str]:
    """A line for each tensor, for `check_models`."""
    return [
        f"{name} as {list(t.shape)} of {t.dtype}{'' if t.requires_grad else ', frozen'}"
        for name, t in tensors.items()
        if is_comparable(t)
    ]


def check_models(descriptions: Sequence[list[str]]) -> None:
    """Raises unless `describe_weights` has given the same on all ranks."""
    if found := _first_difference(descriptions, range(len(descriptions)), "nothing"):
        rank, first, other = found
        raise Disagreement(
            f"Ranks 0 and {rank} built different models: one has {first} where the other has "
            f"{other}. Build the same model on every rank, and make any change to it on all."
        )


def broadcast_weights(group: DistributedGroup, tensors: Mapping[str, Tensor]) -> None:
    """Gives every rank the values that rank 0 has, since they may have had different seeds.

    Only the tensors whose digests differ are sent.
    """
    digests = iter(TensorDigests(filter(has_values, tensors.values()), Readback()).values)
    own_digests = [next(digests) if has_values(tensor) else None for tensor in tensors.values()]
    ours = describe_weights(tensors), own_digests
    if len(set(group.all_gather_object("compares models", text_digest(ours)))) == 1:
        return
    descriptions, all_digests = zip(*group.all_gather_object("compares weights", ours), strict=True)
    check_models(descriptions)
    for (name, tensor), *by_rank in zip(tensors.items(), *all_digests, strict=True):
        if None in by_rank and any(by_rank):
            raise Disagreement(
                f"{name} is on the meta device on rank {by_rank.index(None)} only. Build the model "
                "alike on every rank."
            )
        spec = MessageSpec.of("weights", (contiguous_spec(tensor.shape, tensor.dtype),))
        for rank in (rank for rank, digest in enumerate(by_rank) if digest != by_rank[0]):
            if group.rank == 0:
                group.send(rank, [tensor.detach()], spec)
            elif group.rank == rank:
                (values,) = group.recv(0, spec)()
                assert values is not None
                tensor.detach().copy_(values)
        group.flush()  # or rank 0 would hold a copy of each on its device
    group.synchronize()
    group.all_gather_object("has the weights", None)
