"""No folder imports from one below it in the table of docs/architecture.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "fxpipe"
FOLDERS = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M)
ENTRY_POINTS = {"__init__", "__main__", "api", "options"}


def test_imports_go_one_way():
    assert set(FOLDERS) == {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        imported = re.findall(r"^from fxpipe(?:\.| import )(\w+)", path.read_text("utf-8"), re.M)
        below = FOLDERS[FOLDERS.index(own) + 1 :] if own in FOLDERS else FOLDERS
        assert own in ENTRY_POINTS or not set(imported) & set(below), path
