"""What every rank holds when ranks are processes.

Each process has the batch, runs the prologue, receives every result, joins it and runs the tail.
Threads do all that once, where the first and the last unit run.
"""

from __future__ import annotations

from dataclasses import replace

from fxpipe.ir.graph import info, value
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint, numel
from fxpipe.partition.cost.chain import Chain, ChainWeight
from fxpipe.partition.cost.roofline import total_bytes
from fxpipe.passes.layer_weights import deferrable_weight


def for_processes(chain: Chain, program: Program, batch: SizePoint) -> Chain:
    """`chain`, with the whole batch's tensors charged to every rank in place of the two ends."""
    ends = {0, len(chain) - 1}
    casts = {(unit, nbytes) for unit in ends for nbytes in _cast_bytes(program, unit, batch)}

    def is_replicated(tensor: ChainWeight) -> bool:
        is_cast = len(tensor.readers) == 1 and (tensor.readers[0], tensor.nbytes) in casts
        return not ends.isdisjoint(tensor.readers) and not is_cast

    results = [value(node) for node in program.joined]
    return replace(
        chain,
        batch=tuple(tensor for tensor in chain.batch if not is_replicated(tensor)),
        replicated_bytes=sum(tensor.nbytes for tensor in chain.batch if is_replicated(tensor)),
        result_gradient_bytes=total_bytes([r for r in results if r.requires_grad], batch),
        broadcasters=tuple(sorted(_broadcasters(chain, program))),
    )


def _cast_bytes(program: Program, unit: int, batch: SizePoint) -> list[int]:
    """The sizes of autocast's copies of a unit's weights, which stay with that unit."""
    return [
        numel(value(weight).shape, batch) * value(node).dtype.itemsize
        for node in program.units[unit]
        if info(node).op and info(node).context.autocast and (weight := deferrable_weight(node))
    ]


def _broadcasters(chain: Chain, program: Program) -> set[int]:
    """The units that make a result, or that hold a parameter which the tail reads."""
    joined = set(program.joined)
    read = {n.target for node in program.tail for n in node.all_input_nodes if n.op == "get_attr"}
    units = {index for index, unit in enumerate(program.units) if not joined.isdisjoint(unit)}
    return units | {min(w.readers) for w in chain.weights if w.name in read and not w.is_buffer}
