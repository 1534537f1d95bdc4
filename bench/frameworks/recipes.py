"""Read the diffs in the manual, and apply them to a copy of a framework with `git apply`."""

import os
import re
import subprocess
from pathlib import Path

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "migration.md"
_CUMULATIVE_MARKER = "Apply the smallest change, and then this one."


def read_diffs(section: str, change: str) -> list[str]:
    """The diffs of the "smallest" or the "fastest" change in one framework's section, in order."""
    text = MANUAL_PATH.read_text("utf-8").split(f"\n## {section}\n")[1].split("\n## ")[0]
    text = text.split(f"\n### The {change} change\n")[1].split("\n### ")[0]
    earlier = read_diffs(section, "smallest") if _CUMULATIVE_MARKER in text else []
    return earlier + re.findall(r"^```diff\n(.*?)^```", text, re.M | re.S)


def apply_diff(diff: str, root: Path) -> None:
    """Raise ValueError, with git's message, if `diff` does not apply to the files under `root`."""
    # Inside an enclosing repository, git would resolve the paths from that one's root.
    environment = os.environ | {"GIT_CEILING_DIRECTORIES": str(root.resolve().parent)}
    process = subprocess.run(
        ["git", "apply"], input=diff, cwd=root, env=environment, capture_output=True, text=True
    )
    if process.returncode:
        raise ValueError(f"the diff does not apply to {root}: {process.stderr}")
