"""Message order under the strictest transport: no tags, and each call blocks until it is matched.

Gloo would hide a mistake here, since it buffers and reorders. NCCL does neither.
"""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from fxpipe.partition.schedule.actions import B, F, I, with_recomputation
from fxpipe.partition.schedule.named import SCHEDULES, looped, v_shaped
from fxpipe.runtime.lowering.message_order import Post, Route, itinerary


class Tape:
    """A port that only notes what is posted. A message's manifest is its route."""

    def __init__(self):
        self.posts = []

    def send(self, peer, tensors, route):
        self.posts.append(("send", peer, route))

    def recv(self, peer, route):
        self.posts.append(("receive", peer, route))
        return lambda: []


def posts_of(actions, legs, links, size):
    post = Post(tape := Tape(), legs, lambda route: route)
    for kind, stage, microbatch in actions:
        mine = [link for link in links if kind in ((F,) if link[0] < link[1] else (B, I))]
        for link in (link for link in mine if link[1] == stage):
            post.receive(Route(*link, microbatch))
        for link in (link for link in mine if link[0] == stage):
            post.send(Route(*link, microbatch), [])
    return tape.posts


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
    legs = itinerary(schedule, ranks, tuple(links), seconds)
    queues = [posts_of(schedule[rank], legs[rank], links, size) for rank in range(size)]
    assert sum(map(len, queues)) == 2 * microbatches * sum(ranks[a] != ranks[b] for a, b in links)

    def meet(rank):
        kind, peer, route = queues[rank][0]
        if kind != "send" or not queues[peer] or queues[peer][0][:2] != ("receive", rank):
            return False
        assert queues[peer][0][2] == route
        del queues[rank][0], queues[peer][0]
        return True

    while any(queues):
        assert any(meet(rank) for rank in range(size) if queues[rank]), "deadlock"
