"""The one loop that runs a rank's instructions, in a thread or in a process."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, assert_never

from fxpipe.comm import Message
from fxpipe.comm.group import Group
from fxpipe.partition.schedule.actions import ActionKind
from fxpipe.runtime.execution.stage_state import Mailbox
from fxpipe.runtime.execution.step_state import StepState
from fxpipe.runtime.lowering import instructions as ins

# Surrounds each compute instruction, given the rank that runs it.
ComputeObserver = Callable[[int, ins.Compute], AbstractContextManager[Any]]

_UNOBSERVED = nullcontext()


def execute(
    instructions: Iterable[ins.Instruction],
    state: StepState,
    group: Group,
    observer: ComputeObserver | None = None,
) -> None:
    """Runs one phase of a rank's list. `group` connects that rank to the rest of its pipeline."""
    parameters, placement = state.parameters, state.parameters.placement
    mailbox: Mailbox = {}
    posted: dict[ins.Route, Callable[[], Message]] = {}
    for instruction in instructions:
        try:
            match instruction:
                case ins.Compute():
                    kind, index, _ = instruction.action
                    stage = state.stages[index]
                    with observer(group.rank, instruction) if observer else _UNOBSERVED:
                        if kind is ActionKind.FORWARD or kind is ActionKind.RECOMPUTE:
                            stage.forward(instruction, mailbox)
                        elif kind is ActionKind.WEIGHT_GRAD:
                            stage.weight_grads(instruction.microbatches)
                        else:
                            stage.backward(instruction, mailbox, state.retain_graph)
                case ins.Send(route=route):
                    if spec := state.message_spec(route):
                        group.send(instruction.peer, mailbox.pop(route), spec)
                case ins.PostRecv(route=route):
                    if spec := state.message_spec(route):
                        posted[route] = group.recv(instruction.peer, spec)
                case ins.WaitRecv(route=route):
                    if route in posted:
                        mailbox[route] = posted.pop(route)()
                case ins.WaitSends():
                    group.flush()

                case ins.FetchParams():
                    parameters.fetch(instruction.routes, group)
                case ins.FetchFeeds():
                    state.fetch_feeds(group)
                case ins.ReturnGrads():
                    parameters.return_gradients(instruction.routes, group)
                case ins.SyncWeights():
                    parameters.sync_written(instruction.routes, group)
                case ins.SyncBuffers():
                    placement.share_buffers(instruction.sources)
                case ins.BroadcastResults():
                    state.broadcast_results(group)
                case ins.BroadcastInputGrads():
                    state.broadcast_feed_grads(group)
                case ins.RecvPythonState():
                    if state.python_state:
                        state.python_state.receive_before(instruction.action)
                case ins.SendPythonState():
                    if state.python_state:
                        state.python_state.send_after(instruction.action)

                case ins.Unshard():
                    parameters.unshard(instruction.again)
                case ins.Reshard():
                    parameters.reshard()
                case ins.AlignBuffers():
                    assert state.replicas
                    names, may_resize = instruction.names, instruction.may_resize
                    state.replicas.align_buffers(placement.model, names, may_resize)
                case ins.ReduceGrads():
                    assert state.averager
                    state.averager.start(instruction.stage)
                case _:
                    assert_never(instruction)
        except Exception as error:
            if (served := _stage_served_by(instruction)) is not None:
                device = state.executable.outline.stages[served].device
                error.add_note(f"While stage {served} ran on {device}.")
            raise


def _stage_served_by(instruction: ins.Instruction) -> int | None:
    match instruction:
        case ins.Compute() | ins.RecvPythonState() | ins.SendPythonState():
            return instruction.action.stage
        case ins.Send():
            return instruction.route.source
        case ins.PostRecv() | ins.WaitRecv():
            return instruction.route.destination
    return None
