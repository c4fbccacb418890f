"""The suite forks its sides, so each test runs it in a process that has started no threads."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the suite needs Linux")


def run(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_peers_stages_give_the_unsplit_models_loss_and_gradients():
    printed = run("benchmarks.suite.check", "--sides", "1F1B", "ZB-V")
    assert printed.count("is right under") == 2 * 7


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
        *("benchmarks.suite", "--tiny", "--parts", "training", "--dtypes", "float32"),
        *("--models", "BERT-base", "ViT-base", "--sides", *sides, "--rounds", 2, "--trials", 1),
        *("--results", results, "--publish", page),
    )

    *_, row = map(json.loads, results.read_text().splitlines())
    assert row["key"] == ["training", "float32", "BERT-base"]
    assert [len(row["sides"][side]["seconds"]) for side in sides] == [2, 2, 2]
    lines = [line.replace("|", " ").split() for line in page.read_text().splitlines()]
    assert ["ViT-base", "1.50x", "1.50x"] in lines
    assert "1.50x" in ElementTree.parse(page.with_suffix(".svg")).getroot().itertext()
