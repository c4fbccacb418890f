"""One decorated function in `schedule/named.py` is all that a new schedule needs."""

from unittest.mock import patch

import pytest

from benchmarks.chains import random_problem
from fxpipe import Plan, make_plan
from fxpipe.cli.arguments import parse
from fxpipe.partition.schedule import named
from fxpipe.partition.search.driver import search
from fxpipe.partition.search.request import SearchRequest
from tests.compare import check_step, split, square
from tests.models import Net, rows

# As it would be written at the end of that file.
EAGER_1F1B = '''
@named_schedule("eager-1f1b", aliases=("eager",))
def eager_one_f_one_b(ranks: Sequence[int], microbatches: int) -> Schedule:
    """1F1B with twice the forward passes before the first backward pass, to hide slow links."""
    last_hop = 2 * len(ranks) - 1
    slots = {
        F: lambda s, m: 2 * m + 2 * s,
        B: lambda s, m: 2 * m + 2 * last_hop - 2 * s - 1,
    }
    return _in_slot_order(ranks, microbatches, slots)
'''


@pytest.fixture(autouse=True)
def new_schedule():
    """Beside the first six schedules alone, so that adding a real one changes nothing here."""
    with patch.dict(named.SCHEDULES, list(named.SCHEDULES.items())[:6], clear=True):
        add_to_named_py(EAGER_1F1B)
        yield


def add_to_named_py(source):
    exec(source, dict(vars(named)))


def test_it_trains_by_name_and_from_a_saved_plan():
    pipe, twin = split(Net(), schedule="Eager", microbatches=6, loss_fn=square)
    check_step(pipe, twin, rows())
    assert pipe.plan.actions == named.SCHEDULES["eager-1f1b"]((0, 1, 2), 6)
    assert pipe.plan.actions != named.SCHEDULES["1f1b"]((0, 1, 2), 6)

    plan = Plan.from_json(pipe.plan.to_json())
    pipe, twin = split(Net(), plan=plan, loss_fn=square)
    check_step(pipe, twin, rows("cpu", 5))  # Too few rows for the saved actions.
    assert (pipe.plan.schedule, pipe.plan.microbatches) == ("eager-1f1b", 5)

    del named.SCHEDULES["eager-1f1b"]
    with pytest.raises(ValueError, match="Unknown schedule 'eager-1f1b'"):
        split(Net(), plan=plan, loss_fn=square)


def test_the_automatic_search_chooses_it_where_it_is_best():
    chain, cluster = random_problem(seed=5, units=6, ranks=2)
    plan = search(SearchRequest(chain, 8, cluster, microbatches=8, cuts=(3,)))
    assert plan.schedule == "eager-1f1b"


def test_the_command_line_and_the_errors_know_it(capsys):
    assert parse(["plan", "model", "--schedule", "EAGER_1F1B"]).schedule == "eager-1f1b"
    with pytest.raises(SystemExit):
        parse(["plan", "--help"])
    assert "eager-1f1b" in "".join(capsys.readouterr().out.split())
    with pytest.raises(ValueError, match=r"Did you mean 'eager-1f1b'.*zb-v, eager-1f1b, searched"):
        make_plan(Net(), rows(), schedule="eagr")


def test_a_faulty_schedule_is_refused_and_never_runs():
    add_to_named_py(EAGER_1F1B.replace("eager", "faulty").replace("B: lambda", "I: lambda"))
    with pytest.raises(ValueError, match=r"lacks W\(stage 0"):
        make_plan(Net(), rows(), devices="2xH100", schedule="faulty", loss_fn=square)


@pytest.mark.parametrize("name", ["GPipe", "auto", "custom", "zb_v"])
def test_a_name_cannot_be_taken_twice(name):
    with pytest.raises(ValueError, match="is taken"):
        named.named_schedule(name)(named.fthenb)
