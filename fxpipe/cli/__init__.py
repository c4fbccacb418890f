"""The `fxpipe` command. Nothing here imports torch until the arguments have been accepted."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from fxpipe._torch.patches import suppress_output
from fxpipe.cli.arguments import parse
from fxpipe.cli.terminal import NegativeAnswer, Progress, complain, one_line, say

ANSWER_IS_NO, MISTAKE, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    options = parse(arguments)
    try:
        quiet = redirect_stdout if options.debug else suppress_output
        with quiet(sys.stderr), Progress(sys.stderr) as progress:
            progress("Starting")
            commands = importlib.import_module("fxpipe.cli.commands")
            answer = getattr(commands, options.command)(options, progress)
    except NegativeAnswer as refusal:
        complain(one_line(refusal))
        return ANSWER_IS_NO
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if options.debug:
            raise
        complain(f"fxpipe: {one_line(error)}")
        return MISTAKE
    say(answer)
    return 0
