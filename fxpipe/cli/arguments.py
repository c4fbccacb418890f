"""The commands and their options, and how what people type is read."""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from fxpipe._text import DTYPE_NAMES, parse_bytes
from fxpipe.partition.schedule.named import canonical_name, schedule_names

FORMATS = {".txt": "table", ".md": "markdown", ".csv": "csv", ".json": "json", ".html": "html"}
_MODEL = (
    "a Hugging Face name or folder, a timm or torchvision name, or file.py:function. "
    "hf:, timm: or torchvision: in front chooses the library"
)
_EXAMPLES = """examples:
  fxpipe plan HuggingFaceTB/SmolLM2-135M-Instruct --devices 8xH100 --batch 64 --seq 2048
  fxpipe plan Qwen/Qwen2.5-VL-7B-Instruct --devices 4xH100 --images 2 --image-size 480x640
  fxpipe plan vit_base_patch16_224 --devices 4xA100 -o plan.json -o plan.html
  fxpipe verify my_model.py:build
  fxpipe export distilbert/distilgpt2 stages"""


class InputOption(NamedTuple):
    """One `--input`."""

    name: str | None
    shape: tuple[int, ...]  # of one row
    integer: bool


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"fxpipe: {' '.join(message.split())}. See {self.prog} --help.\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *ignored: Any) -> None:  # type: ignore[override]
        from importlib.metadata import version  # slower than all the rest of --help

        print(f"fxpipe {version('fxpipe')}")
        parser.exit()


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """The options of a command line, or of `sys.argv`. Exits with status 2 on a mistake."""
    parser = _Parser(
        prog="fxpipe",
        description="Pipeline parallelism for any PyTorch model.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="command")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        one = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        one.add_argument("--debug", action="store_true", help="show warnings and tracebacks")
        return one

    plan = command("plan", "say whether a model fits, where to cut it, and how fast it would run")
    _add_output(plan)
    _add_model(plan, batch="4 for each device", seq="1024, or the model's most")
    _add_planner(plan)
    _add_layout(plan)

    verify = command("verify", "compare a pipelined training step with the unsplit model's")
    export = command("export", "write a readable Python file for each stage, with its weights")
    for runner in (verify, export):
        _add_model(runner, batch="4", seq="32", runs=True)
        _add_planner(runner, runs=True)
    export.add_argument("folder", nargs="?", type=Path, help="where to write (default: stages)")
    export.add_argument("-o", "--output", "--out", type=Path, metavar="FOLDER", help="the same")
    export.add_argument("--train", action="store_true", help="export the graph of training mode")

    show = command("show", "print or draw a saved plan")
    show.add_argument("plan", type=Path, help="a plan's JSON file")
    _add_output(show)

    options = parser.parse_args(arguments)
    if options.command is None:
        parser.error(f"give a command: {', '.join(commands.choices)}")
    return options


def _add_model(parser: argparse.ArgumentParser, batch: str, seq: str, runs: bool = False) -> None:
    """`batch` and `seq` describe the defaults. With `runs`, the command needs real weights."""
    parser.add_argument("model", help=_MODEL)
    add = parser.add_argument_group("the model and its batch").add_argument
    add("--batch", "--batch-size", type=_count(2**20), metavar="N", help=f"rows (default: {batch})")
    add("--seq", "--seq-len", type=_count(2**24), metavar="N", help=f"positions (default: {seq})")
    add("--images", type=_count(2**10), metavar="N", help="in each row of a vision-language model")
    add(
        "--image-size", type=_sides, metavar="HxW", help="such as 448 or 480x640 (default: its own)"
    )
    add(
        "--input",
        type=_input,
        action="append",
        metavar="SHAPE",
        help="an input's shape without the batch, such as 3x224x224 or ids=128:int; may repeat",
    )
    add(
        "--set",
        type=_setting,
        action="append",
        metavar="NAME=VALUE",
        help="change its config, or pass this to its function; may repeat",
    )
    add("--dtype", type=_dtype, help="of the weights, such as bf16 (default: the model's)")
    add("--autocast", type=_dtype, metavar="DTYPE", help="compute in bf16 or fp16 where it is safe")
    add("--inference", action="store_true", help="forward passes only, without gradients")
    if runs:
        add("--random-weights", action="store_true", help="load no weights, only the config")


def _add_planner(parser: argparse.ArgumentParser, runs: bool = False) -> None:
    add = parser.add_argument_group("the plan (what is left out is planned)").add_argument
    add(
        "--devices",
        type=_devices,
        help="such as 8xH100, 4xA100+4xH100, hardware.json, cuda:0,cuda:1 or a count "
        "(default: this machine's)",
    )
    add(
        "--memory-limit",
        type=_argument_type(parse_bytes),
        metavar="SIZE",
        help="per rank, such as 40GB or '40 GiB' (default: 90%%)",
    )
    add("--microbatches", type=_count(2**20), metavar="N", help="how many")
    add(
        "--schedule",
        type=_argument_type(canonical_name),
        metavar="NAME",
        help=f"one of {', '.join(schedule_names())}",
    )
    add(
        "--split-at",
        type=lambda text: [name.strip() for name in text.split(",")],
        action="extend",
        metavar="MODULES",
        help="modules that each begin a stage, with commas between them",
    )
    add("--recompute", action=argparse.BooleanOptionalAction, help="activations, in every stage")
    add("--optimizer-slots", type=int, metavar="N", help="state per weight (default: 2, as AdamW)")
    if runs:
        add("--plan", type=Path, metavar="FILE", help="a saved plan to follow")
    parser.set_defaults(plan=None)


def _add_layout(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the layout (by default, one pipeline)").add_argument
    add("--recommend", action="store_true", help="compare the sizes that are not given")
    for name, short, meaning in (
        ("data", "dp", "replicas, which share the batch"),
        ("tensor", "tp", "devices that divide each stage's weights"),
        ("pipeline", "pp", "ranks in a pipeline"),
    ):
        add(f"--{name}-parallel", f"--{short}", type=_count(2**16), metavar="N", help=meaning)
    switch = argparse.BooleanOptionalAction
    add("--fsdp", action=switch, help="replicas divide the weights and their state")
    add("--sequence-parallel", action=switch, help="tensor ranks also divide the tokens")


def _add_output(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--format", type=_format, choices=FORMATS.values(), help="what to print (default: table)")
    add(
        "-o",
        "--output",
        type=_output,
        action="append",
        default=[],
        metavar="FILE",
        help=f"also write a file, ending in {', '.join(FORMATS)}; may repeat",
    )


def _argument_type(read: Callable[[str], object]) -> Callable[[str], object]:
    """Makes argparse show the message of a ValueError from `read`, in place of its own."""

    def convert(text: str) -> object:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None

    return convert


def _count(most: int) -> Callable[[str], int]:
    """Reads a whole number up to `most`. As context lengths are quoted, 8k is 8,192."""

    def count(text: str) -> int:
        match = re.fullmatch(r"(\d{1,12}|\d{1,3}(?:[,_]\d{3})+)\s*([km]?)", text.strip().lower())
        number = match and int(re.sub("[,_]", "", match[1])) * 1024 ** " km".index(match[2] or " ")
        if not number or number > most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most:,}")
        return number

    return count


def _sides(text: str) -> tuple[int, int]:
    """Reads an image's height and width. One number is both."""
    height, separator, width = text.lower().partition("x")
    return _count(2**14)(height), _count(2**14)(width if separator else height)


def _devices(text: str) -> int | str:
    return _count(2**16)(text) if re.fullmatch(r"\s*-?\d*\s*", text) else text


def _dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    if (name := DTYPE_NAMES.get(name, name)) not in DTYPE_NAMES.values():
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(DTYPE_NAMES)}")
    return name


def _format(text: str) -> str:
    return FORMATS.get(f".{text.lower()}", text.lower())


def _input(text: str) -> InputOption:
    size = r"[1-9]\d{0,8}"
    shape = rf"(?:(\w+)=)?({size}(?:[x,]{size})*)(?::(?:(int|int64|long)|float))?"
    if not (match := re.fullmatch(shape, text.replace(" ", ""))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape like 3x224x224 or ids=128:int")
    return InputOption(match[1], tuple(map(int, re.split("[x,]", match[2]))), bool(match[3]))


def _setting(text: str) -> tuple[str, Any]:
    """Reads NAME=VALUE. The value is JSON, a Python constant such as None, or else text."""
    name, equals, given = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not like num_hidden_layers=40")
    try:
        return name, json.loads(given.lower() if given.isalpha() else given)
    except ValueError:
        return name, None if given == "None" else given


def _output(text: str) -> Path:
    """An output file's path. Refuses now what would otherwise fail after the work."""
    path = Path(os.path.expanduser(text))
    if path.suffix.lower() not in FORMATS:
        raise argparse.ArgumentTypeError(f"{text!r} should end in one of {', '.join(FORMATS)}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r} for {path.name}")
    return path
