"""Read a result file, and format Markdown tables."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gpu_prep.tools.timing.table import format_duration

RESULTS = Path(__file__).with_name("results")
OWN_IMPLEMENTATIONS = "gpu-prep", "two cores", "gpu eager", "gpu with upload", "gpu graph replay"


class Results:
    """The rows of one file in `results/`, or none if it does not exist."""

    def __init__(self, name: str) -> None:
        path = RESULTS / name
        self.document = json.loads(path.read_text()) if path.exists() else {}
        self.rows = self.document.get("rows", [])
        self._rows_by_name = {(row.get("case"), row.get("contender")): row for row in self.rows}

    def get_row(self, case: str, contender: str | None = "gpu-prep") -> dict[str, Any]:
        return self._rows_by_name.get((case, contender), {})

    def format_time(self, case: str, contender: str = "gpu-prep", key: str = "median_us") -> str:
        row = self.get_row(case, contender)
        return format_microseconds(row[key]) if key in row else ""

    def compute_ratio(self, case: str, slower: str, faster: str = "gpu-prep") -> float:
        return self.get_row(case, slower)["median_us"] / self.get_row(case, faster)["median_us"]

    def format_comparison(self, case: str, peer: str) -> str:
        """Our time, and in brackets the peer's time over ours."""
        ratio = f" ({self.compute_ratio(case, peer):.1f}x)" if self.get_row(case, peer) else ""
        return self.format_time(case) + ratio

    def format_floor_and_memory(self, case: str) -> list[str]:
        return [self.format_time(case, key="floor_us"), f"{self.get_row(case)['peak_mb']:,.0f} MB"]

    def list_cases(self, pattern: str) -> list[str]:
        timed = (row["case"] for row in self.rows if "median_us" in row)
        return [case for case in dict.fromkeys(timed) if re.match(pattern, case)]

    def list_peers(self, case: str) -> list[str]:
        timed = (row for row in self.rows if row["case"] == case and "median_us" in row)
        return [row["contender"] for row in timed if row["contender"] not in OWN_IMPLEMENTATIONS]

    def format_peers(self, case: str) -> str:
        return "; ".join(f"{p}: {self.compute_ratio(case, p):.1f}x" for p in self.list_peers(case))


def format_microseconds(microseconds: float) -> str:
    return format_duration(microseconds).replace("us", "µs")


def format_table(heading: str, rows: Iterable[Sequence[Any]]) -> str:
    """The table's lines, or no text if it has no rows."""
    lines = [heading.split(" | "), ["---"] * (heading.count("|") + 1), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines if len(lines) > 2)
