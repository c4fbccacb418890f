"""Files that released versions wrote still open whole, print, draw and drive a pipeline.

Commit 94269cb wrote the format 2 plans in `data/`. Never regenerate them. `unit_names.json` has
that commit's names too, except where the sliced head has since changed how it sums its slices.
"""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from fxpipe import Plan, auto_pipeline, make_plan
from fxpipe.partition import planner
from tests.compare import assert_close, assert_same_state, check_step, split, square
from tests.models import Language, Layer, Net, itself, rows, tokens
from tests.ranks import on_ranks
from tests.transformer import PLAN, Transformer

DATA = Path(__file__).parent / "data"
PLANS = sorted(DATA.glob("plan_*.json"))


def saved(name):
    return DATA / f"plan_format_{name}.json"


@pytest.mark.parametrize("path", PLANS, ids=lambda path: path.stem)
def test_a_released_plan_opens_whole_prints_and_draws(path, tmp_path):
    plan, written = Plan.load(path), json.loads(path.read_text())
    assert Plan.from_json(plan.to_json()) == plan
    if written["version"] == 2:
        assert plan.to_json() == path.read_text()
    else:
        assert plan.to_dict()["actions"] == written["actions"]
        assert (plan.data_parallel, plan.tensor_parallel, plan.pipeline_parallel) == (1, 1, 2)

    assert f"Schedule {written['schedule']}, {written['microbatches']} micro-batches" in str(plan)
    plan.save_html(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    assert page.count("<tr>") == 1 + len(written["stages"])
    assert ("Forward of stage 0, micro-batch 1" in page) == ("forecast" in written)


@pytest.mark.parametrize(
    ("name", "make_model", "make_batch", "loss_fn"),
    [
        ("1", Net, lambda: [rows()], square),
        ("2_plain", Net, lambda: [rows()], square),
        ("2_interleaved_recompute", Language, tokens, None),
        ("2_described_hardware", Language, tokens, None),
    ],
)
def test_a_released_plan_runs_as_it_was_saved(name, make_model, make_batch, loss_fn):
    pipe, twin = split(make_model(), ranks=2, plan=saved(name), loss_fn=loss_fn)
    check_step(pipe, twin, *make_batch(), loss_fn=loss_fn or itself)
    assert pipe.plan == Plan.load(saved(name))


def test_a_plan_whose_cut_names_a_vanished_unit_keeps_its_placement():
    written = json.loads(saved("2_plain").read_text())
    written["stages"][1]["start"] = "blocks.2.1:vanished"
    pipe, twin = split(Net(), ranks=2, plan=written, loss_fn=square)
    check_step(pipe, twin, rows())
    assert [s.parameters for s in pipe.plan.stages] == [s["parameters"] for s in written["stages"]]


def train_from_saved_plan(name, **sizes):
    model, twin, plan = Transformer(), Transformer(), Plan.load(saved(name))
    twin.load_state_dict(model.state_dict())
    pipe = auto_pipeline(model, devices=["cpu"] * 4, plan=plan, **sizes)
    batch = tokens("cpu", (8, 7, 6, 5, 8, 3, 2, 4))
    (expected := twin(*batch)).backward()
    replicas = sizes.get("data_parallel", plan.data_parallel)
    assert_close(pipe.train_step(*(t[pipe.data_rank :: replicas] for t in batch)), expected)
    assert_same_state(pipe, twin)
    assert [stage.start for stage in pipe.plan.stages] == [stage.start for stage in plan.stages]
    return pipe.plan == plan


def test_a_released_plan_with_replicas_and_tensor_ranks_runs_as_it_was_saved():
    assert all(on_ranks(4, train_from_saved_plan, "2_data_tensor"))


def test_a_released_plan_in_three_dimensions_serves_another_number_of_replicas():
    sizes = dict(pipeline_parallel=2, data_parallel=1, tensor_parallel=2)
    on_ranks(4, train_from_saved_plan, "2_data_tensor_pipeline", **sizes)


def test_a_released_plan_in_three_dimensions_is_reused_without_a_search():
    plan = Plan.load(saved("2_data_tensor_pipeline"))
    assert (
        make_plan(Transformer(), tokens("cpu", (8, 7, 6, 5)), devices="8xH100", plan=plan) == plan
    )


def test_a_released_hardware_file_describes_the_same_devices():
    before = Plan.load(saved("2_described_hardware"))
    plan = make_plan(Language(), tokens(), devices=DATA / "hardware_format_1.json", microbatches=3)
    assert {stage.device for stage in plan.stages} == {"A100", "card"}
    assert plan.forecast.limits == before.forecast.limits


def spells_out_silu(net, x):
    hidden = net.blocks[0][0](x)
    return net.plain(hidden * hidden.sigmoid())


def writes(net, x):
    hidden = net.blocks[0](x)
    hidden[:, :2] += net.blocks[1](x).chunk(4, dim=1)[0]
    return net.plain(hidden)


def with_opaque_layer():
    model = Net()
    model.blocks[1] = Layer(lambda layer, x: x if x.data_ptr() else -x)
    return model


def with_large_head():
    with torch.device("meta"):
        return Language(vocab=2**16)


TENSOR = dict(tensor_parallel=2, tp_plan=PLAN)
# Between them, these have each kind of node that fxpipe adds to a graph.
GRAPHS = {
    "fused activation": (lambda: Net(spells_out_silu), rows, dict(loss_fn=square)),
    "write in place": (lambda: Net(writes), rows, dict(loss_fn=square)),
    "opaque module": (with_opaque_layer, rows, dict(loss_fn=square)),
    "sliced head": (with_large_head, lambda: tokens(lengths=[512] * 8), {}),
    "tensor parallel": (lambda: Transformer(depth=1), tokens, TENSOR),
    "sequence parallel": (
        lambda: Transformer(depth=1),
        tokens,
        dict(TENSOR, sequence_parallel=True),
    ),
}


def unit_names(graph):
    make_model, make_batch, options = GRAPHS[graph]
    with patch.object(planner, "search", wraps=planner.search) as search:
        make_plan(
            make_model(), make_batch(), devices="2xH100", microbatches=1, schedule="1f1b", **options
        )
    return list(search.call_args.args[0].chain(1).names)


@pytest.mark.parametrize("graph", GRAPHS)
def test_unit_names_stay_as_released_since_saved_plans_hold_them(graph):
    assert unit_names(graph) == json.loads((DATA / "unit_names.json").read_text())[graph]
