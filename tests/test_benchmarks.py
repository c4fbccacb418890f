"""The suite forks its sides, so each test runs it in a process that has started no threads."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

ROOT = Path(__file__).parents[1]
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the suite needs Linux"),
    pytest.mark.skipif(torch.__version__ < "2.12", reason="the peer's ranks send to themselves"),
]


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_peers_stages_give_the_unsplit_models_loss_and_gradients():
    printed = run("-m", "benchmarks.suite.check", "--sides", "1F1B", "ZB-V")
    assert printed.count("is right under") == 2 * 7


@pytest.mark.slow
def test_a_run_adds_to_earlier_results_and_fills_the_page(tmp_path):
    results, page = tmp_path / "results.jsonl", tmp_path / "page.md"
    earlier = {"shape": "", "sides": {}}
    for side, seconds in {"even": [2, 3, 9], "fxpipe": [1, 2, 2], "one core": [4]}.items():
        earlier["sides"][side] = {"seconds": seconds, "peak": 0}
    key = ["training", "float32", "ViT-base"]
    results.write_text(json.dumps({"version": 1, "key": key, **earlier}) + "\n")
    page.write_text((ROOT / "docs/benchmarks.md").read_text())

    sides = ["even", "fxpipe", "one core"]
    run(
        *("-m", "benchmarks.suite", "--tiny", "--parts", "training", "--dtypes", "float32"),
        *("--models", "BERT-base", "ViT-base", "--sides", *sides, "--rounds", 2, "--trials", 1),
        *("--results", results, "--publish", page),
    )

    *_, row = map(json.loads, results.read_text().splitlines())
    assert row["key"] == ["training", "float32", "BERT-base"]
    assert [len(row["sides"][side]["seconds"]) for side in sides] == [2, 2, 2]
    lines = [line.replace("|", " ").split() for line in page.read_text().splitlines()]
    assert ["ViT-base", "1.50x", "1.50x"] in (line[:3] for line in lines)
    assert "1.50x" in ElementTree.parse(page.with_suffix(".svg")).getroot().itertext()


EMULATE = """
import torch
from benchmarks.suite import emulated, team
from fxpipe.partition.schedule.named import SCHEDULES
from fxpipe.partition.schedule.simulate import StageCost

torch.set_num_threads(1)
ranks = (0, 1, 1, 0)
stages = [StageCost(rank, 0.001, 0.002, 0.004) for rank in ranks]
layout = emulated.Layout(stages, SCHEDULES["zb-v"](ranks, 4))
for name in ("fxpipe", "ZB-V"):
    with team.Team(emulated.emulation(name, layout, stretch=1)) as running:
        running.step()
        print(*running.results())
"""


@pytest.mark.slow
def test_both_runtimes_run_each_pass_of_an_emulated_stage_once():
    asked = [float(seconds) for seconds in run("-c", EMULATE).split()]
    assert asked == pytest.approx([2 * 4 * 0.007] * 4)
