"""Result files: JSON with the machine, and one row a line so that changes read well."""

import json
from pathlib import Path
from typing import Any

from gpu_prep.tools.timing import machine
from gpu_prep.tools.timing.measure import Row
from testkit import data


def write(path: Path, rows: list[Row], **more: Any) -> None:
    header = {
        "machine": machine.describe(),
        "real_data": data.get_data_directory() is not None,
        **more,
    }
    lines = [f' "{key}": {json.dumps(value)},' for key, value in header.items()]
    body = ",\n".join(f"  {json.dumps(row)}" for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["{", *lines, ' "rows": [', body, " ]", "}", ""]))
