"""Each detector fires on a planted fault, and stays quiet once the fault is mended."""

import threading

import pytest
import torch

from tests import simulated
from tests.simulated.pools import in_simulation, on_simulated, on_simulated_ranks


def ones(device="sim:1"):
    return torch.ones(8, device=device)


def two_streams(device="sim:1"):
    torch.sim.synchronize(device)
    return torch.sim.current_stream(device), torch.Stream(device)


@in_simulation
def test_mixed_devices_are_refused():
    for other in ("sim:2", "cpu"):
        with pytest.raises(RuntimeError, match="same device"):
            ones() + ones(other)
        with pytest.raises(RuntimeError, match="same device"):
            torch.cat([ones(), ones(other)])
    with pytest.raises(RuntimeError, match="same device"):
        ones()[torch.tensor([0], device="sim:2")]
    assert (ones() * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("first, second", [("neg_", "neg"), ("neg", "neg_"), ("neg_", "neg_")])
@in_simulation
def test_a_race_between_streams(first, second, ordered):
    x = ones()
    main, side = two_streams()
    with simulated.watch() as report:
        getattr(x, first)()
        if ordered:
            side.wait_stream(main)
        with torch.sim.stream(side):
            getattr(x, second)()
    torch.sim.synchronize("sim:1")
    assert report.kinds == (set() if ordered else {"race"})
    assert all("test_detectors.py" in finding.line for finding in report.findings)


@in_simulation
def test_two_reads_and_writes_to_different_bytes_are_no_race():
    x, y = ones(), ones()
    _, side = two_streams()
    x[:4].copy_(y[:4])
    with torch.sim.stream(side):
        x[4:].copy_(y[:4])
    torch.sim.synchronize("sim:1")
    assert x.sum().item() == 8


@in_simulation
def test_an_event_orders_only_the_work_before_it():
    x = ones()
    main, side = two_streams()
    side.wait_event(main.record_event())
    x.neg_()
    with simulated.watch() as report, torch.sim.stream(side):
        x.neg()
    torch.sim.synchronize("sim:1")
    assert report.kinds == {"race"}


@in_simulation
def test_polling_by_another_thread_hides_no_race():
    x = ones()
    main, side = two_streams()
    x.neg_()
    watchdog = threading.Thread(target=main.record_event().query)
    watchdog.start()
    watchdog.join()
    with simulated.watch() as report, torch.sim.stream(side):
        x.neg()
    torch.sim.synchronize("sim:1")
    assert report.kinds == {"race"}


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait_stream"])
@pytest.mark.parametrize("free", ["del", "resize"])
@in_simulation
def test_reuse_of_memory_that_another_stream_still_reads(free, remedy):
    x = ones()
    main, side = two_streams()
    with torch.sim.stream(side):
        x.neg()
    if remedy == "record_stream":
        x.record_stream(side)
    if remedy == "wait_stream":
        main.wait_stream(side)
    if free == "del":
        del x
    else:
        x.untyped_storage().resize_(0)
    with simulated.watch() as report:
        ones()
    assert report.kinds == (set() if remedy else {"unsafe reuse"})


@in_simulation
def test_a_new_block_is_unsafe_on_another_stream():
    _, side = two_streams()
    ones()  # freed at once, with its kernel still queued
    x = torch.empty(8, device="sim:1")
    with simulated.watch() as report, torch.sim.stream(side):
        x.zero_()
    torch.sim.synchronize("sim:1")
    assert report.kinds == {"unsafe reuse"}


@in_simulation
def test_a_kernel_on_the_wrong_current_device():
    with simulated.watch() as report:
        simulated.launch(ones("sim:2"))
    assert report.kinds == {"wrong current device"}
    x = ones("sim:2").requires_grad_()
    with torch.sim.device(2):
        y = simulated.launch(x)
    y.sum().backward()
    with pytest.raises(ValueError, match="cpu tensor"):
        simulated.launch(torch.ones(2))


def touch_device_zero():
    actions = {
        "allocation": lambda: torch.empty(1, device="sim:0"),
        "stream": lambda: torch.Stream("sim:0"),
        "event": lambda: torch.sim.current_stream(0).record_event(),
        "synchronize": lambda: torch.sim.synchronize(0),
        "memory": lambda: torch.sim.mem_get_info(0),
        "set_device": lambda: torch.sim.set_device(0),
        "properties": lambda: torch.sim.get_device_properties(0),
    }
    strays = set()
    for name, action in actions.items():
        torch.sim.set_device(simulated.own_device())
        with simulated.watch() as report:
            action()
        if report.kinds == {"stray context"}:
            strays.add(name)
    torch.sim.set_device(simulated.own_device())
    return strays


def test_a_rank_that_touches_another_ranks_device():
    everything = {"allocation", "stream", "event", "synchronize", "memory", "set_device"}
    assert on_simulated_ranks(2, touch_device_zero) == [set(), everything]


@in_simulation
def test_allocations_are_counted_by_device():
    with simulated.watch() as report:
        ones("sim:3").neg().to("sim:2")
    assert report.allocations == {"sim:3": 2, "sim:2": 1}


@in_simulation
def test_host_waits_are_listed_with_their_lines():
    x, host, pinned = ones(), torch.ones(8), torch.ones(8).pin_memory()
    mask, counts, stream = x > 0, x.long(), torch.sim.current_stream(1)
    waiting = [
        lambda: x.sum().item(),
        lambda: bool(mask.all()),
        lambda: x.tolist(),
        lambda: x.cpu(),
        lambda: host.to("sim:1"),
        lambda: pinned.to("sim:1"),
        lambda: host.to("sim:1", non_blocking=True),
        lambda: host.copy_(x, non_blocking=True),
        lambda: torch.tensor([1.0], device="sim:1"),
        lambda: x.nonzero(),
        lambda: x[mask],
        lambda: x[[0, 1]],
        lambda: x.masked_select(mask),
        lambda: x.unique(),
        lambda: x.repeat_interleave(counts),
        lambda: torch.equal(x, x.neg()),
        lambda: stream.synchronize(),
        lambda: stream.record_event().synchronize(),
        lambda: torch.accelerator.synchronize(1),
    ]
    for action in waiting:
        with simulated.watch() as report:
            action()
        line = f"tests/simulated/test_detectors.py:{action.__code__.co_firstlineno}"
        assert [wait.line for wait in report.host_waits] == [line]
    with simulated.watch() as report:
        pinned[2:].to("sim:1", non_blocking=True)
        assert x.to("cpu", non_blocking=True).is_pinned()
        assert torch.empty(2, pin_memory=True).is_pinned() and not host.is_pinned()
        x.to("sim:2")
        x[counts] = x.neg()
        x.index_put_((mask,), torch.tensor(0.0))
        x.repeat_interleave(counts, output_size=8)
        stream.record_event().query()
    assert not report.host_waits


def race():
    x = ones()
    with torch.sim.stream(torch.Stream("sim:1")):
        x.neg()


def test_a_finding_fails_the_function_that_caused_it():
    with pytest.raises(AssertionError, match=r"test_detectors.py:\d+: race: neg on stream"):
        on_simulated(race)


def test_this_process_has_no_simulated_devices():
    assert not simulated.installed()
