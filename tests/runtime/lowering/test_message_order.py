"""Message order under the strictest transport: no tags, and each call blocks until it is matched.

Gloo would hide a mistake here, since it buffers and reorders. NCCL does neither.
"""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from fxpipe.partition.schedule.actions import F, with_recomputation
from fxpipe.partition.schedule.named import SCHEDULES, looped, v_shaped
from fxpipe.runtime.lowering.instructions import Compute, PostRecv, Send, WaitRecv
from fxpipe.runtime.lowering.message_order import MessageOrder


def operations(order, rank, actions):
    """A rank's sends and posted receives. Each receive must be posted once, before its wait."""
    computes = [Compute(action, (action.microbatch,)) for action in actions]
    instructions, posted = order.insert(rank, computes), set()
    for instruction in instructions:
        if isinstance(instruction, PostRecv):
            posted.add(instruction.route)
        elif isinstance(instruction, WaitRecv):
            posted.remove(instruction.route)
    assert not posted
    return [item for item in instructions if isinstance(item, (Send, PostRecv))]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(SCHEDULES)), st.integers(2, 5), st.integers(1, 9), st.randoms())
def test_no_schedule_deadlocks_or_mismatches(name, size, microbatches, random):
    ranks = {"interleaved": looped(3 * size, size), "zb-v": v_shaped(2 * size, size)}.get(name)
    ranks = ranks or tuple(range(size))
    schedule = with_recomputation(SCHEDULES[name](ranks, microbatches), [random.randrange(size)])
    pairs = itertools.combinations(range(len(ranks)), 2)
    links = [(a, b) for a, b in pairs if random.random() < (0.9 if b == a + 1 else 0.3)]
    if any(action.kind is not F for action in schedule[0]):
        links += [(b, a) for a, b in links if random.random() < 0.8]
    seconds = tuple(random.choice([0, 1, random.random()]) for _ in ranks)
    order = MessageOrder(schedule, ranks, links, seconds)
    queues = [operations(order, rank, schedule[rank]) for rank in range(size)]
    assert sum(map(len, queues)) == 2 * microbatches * sum(ranks[a] != ranks[b] for a, b in links)

    def meet(rank):
        send = queues[rank][0]
        if not isinstance(send, Send) or not queues[send.peer]:
            return False
        receive = queues[send.peer][0]
        if not isinstance(receive, PostRecv) or receive.peer != rank:
            return False
        assert receive.route == send.route
        del queues[rank][0], queues[send.peer][0]
        return True

    while any(queues):
        assert any(meet(rank) for rank in range(size) if queues[rank]), "deadlock"
