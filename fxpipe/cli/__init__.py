"""The `fxpipe` command. Nothing here imports torch until the arguments have been accepted."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from fxpipe._torch.patches import redirect_stdout, suppress_output
from fxpipe.cli.arguments import parse
from fxpipe.cli.terminal import NegativeAnswer, Progress, one_line, print_answer

# Exit statuses
ANSWER_IS_NO = 1
MISTAKE = 2
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    options = parse(arguments)
    try:
        quiet = redirect_stdout if options.debug else suppress_output
        with quiet(sys.stderr), Progress(sys.stderr) as progress:
            progress("Starting")
            from fxpipe.cli import commands  # which imports torch

            answer = getattr(commands, options.command)(options, progress)
    except NegativeAnswer as error:
        print(one_line(error), file=sys.stderr)
        return ANSWER_IS_NO
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if options.debug:
            raise
        print(f"fxpipe: {one_line(error)}", file=sys.stderr)
        return MISTAKE
    print_answer(answer)
    return 0
