"""Results as JSON lines, each written as soon as it is measured, so that a run can be resumed."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

VERSION = 1


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows: dict[tuple[str, ...], dict[str, Any]] = {}
        lines = path.read_text().splitlines() if path.exists() else []
        for line in lines:
            row = json.loads(line)
            if row["version"] != VERSION:
                raise ValueError(f"{path} has version {row['version']}: name another file.")
            self._rows[tuple(row["key"])] = row

    def get(self, *key: str) -> dict[str, Any] | None:
        return self._rows.get(key)

    def obtain(
        self, key: tuple[str, ...], measure: Callable[[], dict[str, Any]], again: bool = False
    ) -> dict[str, Any]:
        """The stored row, which is measured if there is none."""
        if again or key not in self._rows:
            line = json.dumps({"version": VERSION, "key": key, **measure()})
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                print(line, file=file)
            self._rows[key] = json.loads(line)
        return self._rows[key]
