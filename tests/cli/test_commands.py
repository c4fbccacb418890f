import csv
import importlib
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fxpipe import Plan, auto_pipeline, make_plan, recommend
from fxpipe.cli.terminal import Progress
from fxpipe.runtime.lazy.switch import lazy_execution


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fxpipe", "plan", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--devices" in done.stdout and "interleaved" in done.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "tabulate"}


def test_the_printed_plan_is_make_plans_and_trains_the_model(fxpipe):
    result = fxpipe("plan nets.py:with_loss --devices 2xh100 --microbatches 3 --format json")
    assert "Chatter" in result.err
    Path("plan.json").write_text(result.out, encoding="utf-16")  # as PowerShell's > does
    model, inputs, loss_fn = importlib.import_module("nets").with_loss()
    expected = make_plan(model, None, inputs, devices="2xH100", loss_fn=loss_fn, microbatches=3)
    assert Plan.load("plan.json") == expected

    pipe = auto_pipeline(model, devices=["cpu"] * 2, loss_fn=loss_fn, plan="plan.json")
    loss = pipe.train_step(**inputs)
    torch.testing.assert_close(loss, loss_fn(model(inputs["input"]), inputs["target"]))
    assert pipe.plan.actions == expected.actions
    assert fxpipe("show plan.json").out == f"{expected}\n"


def test_every_format_gives_the_same_stages(fxpipe):
    files = " ".join(f"-o plan.{suffix}" for suffix in ("json", "csv", "md", "html", "txt"))
    result = fxpipe(f"plan nets.py:mlp --devices 3xA100 --split-at 2,4 --batch 1k {files}")
    plan = Plan.load("plan.json")
    assert [stage.modules for stage in plan.stages] == ["0-1", "2-3", "4-5, <loss_fn>"]
    assert "[1024, 16]" in result.out and "Fits on 3xA100" in result.out
    assert Path("plan.txt").read_text() == result.out
    rows = list(csv.DictReader(io.StringIO(Path("plan.csv").read_text(encoding="utf-8-sig"))))
    assert [float(row["seconds"]) for row in rows] == [stage.seconds for stage in plan.stages]
    assert [int(row["parameters"]) for row in rows] == [2 * (16 * 16 + 16)] * 3
    assert [row["modules"] for row in rows] == [
        "'0-1",
        "'2-3",
        "'4-5, <loss_fn>",
    ]  # and so no dates
    for stage in plan.stages[:2]:
        assert f"| {stage.modules} " in Path("plan.md").read_text()
        assert f">{stage.modules}<" in Path("plan.html").read_text()


def test_names_stay_text_in_csv_and_markdown(fxpipe):
    names = ["=1+1", "@SUM(A1)", "TRUE", "mar-1", 'a|<b>"*c*', "層\n"]
    line = "plan nets.py:named --devices 6xH100 --inference -o plan.json --format csv --set"
    rows = csv.DictReader(io.StringIO(fxpipe(line, f"names={json.dumps(names)}").out))
    assert [row["modules"] for row in rows] == [*(f"'{n}" for n in names[:4]), names[4], "層\\n"]
    assert r'| a\|\<b\>"\*c\* ' in fxpipe("show plan.json --format md").out


def test_a_model_that_does_not_fit_gets_a_no_and_a_limit_that_would_do(fxpipe):
    line = "plan nets.py:mlp --set width=8192 --devices 2xH100 --format json --memory-limit"
    result = fxpipe(line, "1 GiB", status=1)
    answer = result.err.splitlines()[-1]
    assert not result.out
    assert answer.startswith("Does not fit on 2xH100.")
    enough = answer.partition("--memory-limit of ")[2].split()[0]
    assert 2**30 < max(Plan.from_json(fxpipe(line, enough).out).peak_bytes) <= int(enough)


def test_replicas_share_the_batch(fxpipe):
    line = "plan nets.py:with_loss --devices 4xH100 --batch 12 --pp 2 --fsdp -o plan.json"
    assert "[6, 16], in each of 2 replicas" in fxpipe(line).text
    model, inputs, loss_fn = importlib.import_module("nets").with_loss(batch=6)
    options = dict(devices="4xH100", loss_fn=loss_fn, data_parallel=2, fsdp=True)
    assert Plan.load("plan.json") == make_plan(model, None, inputs, **options)


def test_the_recommended_layout_is_the_librarys(fxpipe):
    text = fxpipe(
        "plan nets.py:with_loss --devices 2xH100 --batch 12 --recommend -o plan.json"
    ).text
    model, inputs, loss_fn = importlib.import_module("nets").with_loss(batch=12)
    best, *others = recommend(model, None, inputs, devices="2xH100", loss_fn=loss_fn)
    assert Plan.load("plan.json") == best
    assert f"Fastest: {best.parallelism} x" in text and text.count("Next:") == len(others)


def test_an_untraced_model_is_given_a_speed(fxpipe):
    with lazy_execution("never"):
        text = fxpipe("plan nets.py:untraceable --devices 2xH100").text
    assert "runs as it is" in text and "only the weights" not in text
    assert "Fits on 2xH100" in text and "rows/s" in text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("nets.py:with_inputs", "input [6, 16]."),
        ("nets.py:with_inputs --batch 20 --dtype bf16", "in bfloat16. Training on input [20, 16]."),
        ("nets.py:with_loss --batch 9", "input [9, 16], target [9, 16]."),
        ("nets.py:mlp --input 5x16 --inference", "Inference on input [8, 5, 16]."),
        ("nets.py:tied --seq 7", "2.43K parameters in float32. Training on input [8, 7]."),
    ],
)
def test_a_function_gets_the_batch_that_was_asked_for(fxpipe, arguments, expected):
    assert expected in fxpipe(f"plan {arguments} --devices 2xH100").text


def test_autocast_makes_a_step_faster(fxpipe):
    line = "plan nets.py:mlp --set width=4096 --batch 8k --devices 2xH100 --format json"
    line += " --schedule 1f1b --microbatches 4"
    plain, mixed = (
        Plan.from_json(fxpipe(f"{line} {more}").out) for more in ("", "--autocast bf16")
    )
    assert mixed.step_seconds < plain.step_seconds / 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("with_loss", "2 micro-batches"),
        ("mlp --devices 2xH100 --inference", "2 micro-batches"),
        ("normalised", "1 micro-batch."),
    ],
)
def test_verify_divides_the_batch_where_it_may(fxpipe, arguments, expected):
    devices = "" if "--devices" in arguments else "--devices cpu,cpu"
    text = fxpipe(f"verify nets.py:{arguments} {devices}").text
    assert expected in text and "matches the unsplit model" in text


def test_verify_fails_when_the_pipeline_is_wrong(fxpipe, monkeypatch):
    monkeypatch.setattr("fxpipe.runtime.execution.step.dense", lambda tensor: tensor + 1)
    assert "first differs" in fxpipe("verify nets.py:mlp --devices cpu,cpu", status=1).err


def test_an_export_for_described_hardware_gives_the_models_output(fxpipe):
    assert "Wrote 3 stages" in fxpipe("export nets.py:mlp --devices 3xH100 --schedule 1f1b").text
    torch.manual_seed(0)
    model, x = importlib.import_module("nets").mlp(), torch.randn(5, 16)
    torch.testing.assert_close(importlib.import_module("stages").load()(x), model(x))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "give a command"),
        ("plan", "required: model"),
        ("plan nets.py:mlp --batch 0", "'0' is not a whole number"),
        ("plan nets.py:mlp --seq 99999999999", "from 1 to 16,777,216"),
        ("plan nets.py:mlp --batch 1m --input 99999", "smaller --batch"),
        ("plan nets.py:mlp --dtype int3", "'int3' is none of bf16"),
        ("plan nets.py:mlp --devices 8xZ9", "Unknown device 'z9'"),
        ("plan nets.py:mlp --devices 99999999xH100", "too many devices"),
        ("plan nets.py:mlp --devices absent.json", "absent.json: No such file"),
        ("plan nets.py:mlp --memory-limit lots", "'lots' is not a size"),
        ("plan nets.py:mlp --schedule 1f2b", "Did you mean '1f1b'"),
        ("plan nets.py:mlp --split-at 55", "--split-at names '55'"),
        ("plan nets.py:mlp --dp 3", "--data-parallel 3 does not divide up 2 devices"),
        ("plan nets.py:mlp --dp 2 --batch 5", "--batch 5 does not divide among 2 replicas"),
        ("plan nets.py:mlp --fsdp", "--fsdp needs --data-parallel above 1"),
        ("plan nets.py:mlp --input 7", "failed on input [8, 7]"),
        ("plan nets.py:mlp -o plan.pdf", "should end in one of"),
        ("plan nets.py:mlp -o absent/plan.md", "no folder 'absent'"),
        ("plan nets.py", "as in nets.py:build"),
        ("plan absent.py:mlp", "absent.py: No such file"),
        ("plan nets.py:absent", "has no function 'absent'. It has mlp,"),
        ("plan nets.py:broken", "ZeroDivisionError: division by zero (nets.py, line"),
        ("plan nets.py:nothing", "returned None. It should return the model"),
        ("plan nets.py:with_inputs --seq 4", "a parameter named seq"),
        ("plan ./absent", "no file or folder './absent'"),
        ("plan .", "has no config.json"),
        ("plan torchvision:resnet81", "Did you mean resnet18?"),
        ("show nets.py", "nets.py: This is not a plan"),
        ("export nets.py:mlp nets.py", "nets.py is a file"),
    ],
)
def test_a_mistake_gets_one_line(fxpipe, line, expected):
    devices = "--devices 2xH100" if line.startswith("plan ") and "--devices" not in line else ""
    result = fxpipe(f"{line} {devices}", status=2)
    (complaint,) = (text for text in result.err.splitlines() if "Chatter" not in text)
    assert complaint.startswith("fxpipe: ") and expected in complaint
    assert not result.out


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_shows_on_a_terminal_and_clears_its_line():
    terminal = Terminal()
    with Progress(terminal) as progress:
        progress("Planning")
        progress("Done")
    assert terminal.getvalue().split("\r") == ["Planning...", "Done...    ", "       ", ""]


def test_nothing_but_the_models_own_words_reaches_a_pipe(fxpipe):
    assert fxpipe("plan nets.py:normalised --devices 2xH100").err == "Chatter while importing.\n"
