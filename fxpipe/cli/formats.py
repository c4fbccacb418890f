"""A plan in each of the forms that the command line prints."""

from __future__ import annotations

import csv
import io
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from fxpipe._text import printable
from fxpipe.cli.arguments import FORMATS
from fxpipe.partition.plan import Plan
from fxpipe.viz import table
from fxpipe.viz.page import page

# Text that a spreadsheet leaves alone begins with a letter, and is no truth value or date.
_PLAIN = re.compile(
    r"(?!(?:true|false)$|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\W\d]+$)"
    r"\(?[^\W\d]|1f1b$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class PlanReport:
    """A plan with the sentences that go before and after it."""

    plan: Plan
    heading: Sequence[str] = ()  # what was planned
    verdict: Sequence[str] = ()

    def render(self, form: str) -> str:
        """The report in one of `FORMATS`."""
        return getattr(self, f"_{form}")()

    def write(self, path: Path) -> None:
        """Writes the format that the suffix names."""
        form = FORMATS[path.suffix.lower()]
        # Without the mark, Excel reads a CSV file in the machine's own code page.
        path.write_text(self.render(form), encoding="utf-8-sig" if form == "csv" else "utf-8")

    def _table(self) -> str:
        parts = (_paragraphs(self.heading), str(self.plan), _paragraphs(self.verdict))
        return "\n\n".join(filter(None, parts)) + "\n"

    def _markdown(self) -> str:
        plan = self.plan
        rows = [
            map(_escape_markdown, table.cells(plan, index)) for index in range(len(plan.stages))
        ]
        grid = tabulate(rows, table.HEADERS, "pipe", disable_numparse=True, colalign=table.ALIGN)
        after = (*table.summary(plan), *plan.notes, *self.verdict)
        return (
            "\n\n".join([*map(_escape_markdown, self.heading), grid, *map(_escape_markdown, after)])
            + "\n"
        )

    def _csv(self) -> str:
        plan, text = self.plan, io.StringIO()
        rows = [
            {
                "stage": index,
                "rank": stage.rank,
                "device": _escape_csv(stage.device),
                "modules": _escape_csv(stage.modules),
                "parameters": table.parameter_count(plan, stage),
                "seconds": stage.seconds,
                "memory_bytes": stage.memory_bytes,
                "sent_bytes": stage.sent_bytes,
                "recompute": int(stage.recompute),
                "rank_peak_bytes": plan.peak_bytes[stage.rank],
                "schedule": _escape_csv(plan.schedule),
                "data_parallel": plan.data_parallel,
                "tensor_parallel": plan.tensor_parallel,
                "microbatches": plan.microbatches,
                "step_seconds": plan.step_seconds,
            }
            for index, stage in enumerate(plan.stages)
        ]
        writer = csv.DictWriter(text, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()

    def _json(self) -> str:
        return self.plan.to_json()

    def _html(self) -> str:
        return page(self.plan, [*self.heading, *self.verdict])


def _paragraphs(lines: Sequence[str]) -> str:
    fill = textwrap.TextWrapper(table.WIDTH, break_on_hyphens=False, break_long_words=False).fill
    return "\n".join(fill(printable(line)) for line in lines)


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _escape_csv(text: str) -> str:
    """An apostrophe keeps `=A1` from running, and `0-3` from becoming a date."""
    text = printable(text)
    return text if _PLAIN.match(text) else f"'{text}"
