"""Benchmark results as text."""

import itertools
from typing import Any

from gpu_prep.tools.timing.measure import Row

_COLUMNS = {"median_us": "median", "spread_us": "spread", "floor_us": "floor", "first_us": "first"}


def format_duration(microseconds: float) -> str:
    for limit, unit in ((1e6, "s"), (1e3, "ms")):
        if microseconds >= 0.9995 * limit:
            return f"{microseconds / limit:.3g} {unit}"
    return f"{microseconds:.3g} us"


def format_rows(rows: list[Row]) -> str:
    lines = []
    for case, case_rows in itertools.groupby(rows, key=lambda row: row["case"]):
        lines += ["", case]
        baseline = None
        for row in case_rows:
            if "median_us" not in row:
                state = (
                    f"FAILED: {row['error']}"
                    if "error" in row
                    else f"not measured: {row['skipped']}"
                )
                lines.append(f"  {row['contender']:<26}{state}")
                continue
            baseline = baseline or row["median_us"]
            cells = [format_duration(row[key]) for key in _COLUMNS]
            cells += ["-" if row["peak_mb"] is None else f"{row['peak_mb']} MB"]
            cells += [f"{baseline / row['median_us']:.2f}x"]
            lines.append(f"  {row['contender']:<26}" + "".join(f"{cell:>10}" for cell in cells))
    return "\n".join(lines)


def format_results(results: dict[str, Any]) -> str:
    machine = results["machine"]
    heading = "".join(f"{title:>10}" for title in (*_COLUMNS.values(), "peak", "speed"))
    return (
        f"CPU: {machine['cpu']}; GPU: {machine['gpu'] or 'none'}\n\n{'':<28}{heading}"
        f"{format_rows(results['rows'])}\n\n"
        "spread: interquartile range. floor: inputs and outputs at the peak memory bandwidth.\n"
        "first: the first timed call. speed: against the first row."
    )
