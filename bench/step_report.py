"""The tables and the chart of whole steps in OpenPCDet, from `bench.frameworks.openpcdet time`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from bench.tables import Results, format_microseconds, format_table

# The stages of each column, and its colour in the chart.
STAGE_GROUPS = {
    "Loading": (("loading",), "#e69f00"),
    "Encoder and scatter": (("pillar encoder", "scatter"), "#0072b2"),
    "Targets, or decoding and NMS": (("targets", "decoding and NMS"), "#009e73"),
    "Convolutions": (("convolutions",), "#999999"),
    "Loss, backward and optimizer": (("loss", "backward", "optimizer"), "#cccccc"),
}


def _pair_rows(steps: Results) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    for off, on in zip(steps.rows[::2], steps.rows[1::2], strict=True):
        yield f"{off['model']}, {off['mode']}", off, on


def _sum_stages(row: dict[str, Any]) -> list[float]:
    return [sum(row["stages_ms"].get(s, 0) for s in stages) for stages, _ in STAGE_GROUPS.values()]


def format_step_table(steps: Results) -> str:
    rows = (
        [
            label,
            *(format_microseconds(1e3 * row["step_ms"]) for row in (off, on)),
            f"**{off['step_ms'] / on['step_ms']:.2f}x**",
            f"{off['peak_memory_mb']:,} MB → {on['peak_memory_mb']:,} MB",
        ]
        for label, off, on in _pair_rows(steps)
    )
    return format_table("Step | Fast paths off | On | Gain | Peak memory", rows)


def format_stage_table(steps: Results) -> str:
    rows = (
        [label, *map("{:,.1f} → {:,.1f}".format, _sum_stages(off), _sum_stages(on))]
        for label, off, on in _pair_rows(steps)
    )
    return format_table(" | ".join(["Milliseconds, off → on", *STAGE_GROUPS]), rows)


def draw_chart(steps: Results, path: Path) -> None:
    """Two stacked bars for each step. The one with the fast paths off has the full width."""
    left, width, pitch, top = 290, 440, 56, 62
    image = Image.new("RGB", (860, top + pitch * len(steps.rows) // 2), "white")
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(13)
    device = steps.document["device"].replace("cpu", "a CPU")
    draw.text((10, 8), f"Time by stage in OpenPCDet on {device}, fast paths off and on", "black")
    x = 10.0
    for name, (_, colour) in STAGE_GROUPS.items():
        draw.rectangle((x, 34, x + 12, 46), colour)
        draw.text((x + 17, 40), name, "black", anchor="lm")
        x += 35 + draw.textlength(name)
    for index, (label, off, on) in enumerate(_pair_rows(steps)):
        scale = width / sum(_sum_stages(off))
        draw.text((left - 34, top + pitch * index + 20), label, "black", anchor="rm")
        for offset, name, row in ((0, "off", off), (22, "on", on)):
            x, y = left, top + pitch * index + offset
            draw.text((left - 6, y + 9), name, "black", anchor="rm")
            for time, (_, colour) in zip(_sum_stages(row), STAGE_GROUPS.values(), strict=True):
                draw.rectangle((x, y, x + scale * time, y + 18), colour)
                x += scale * time
            draw.text((x + 6, y + 9), f"{sum(_sum_stages(row)):,.0f} ms", "black", anchor="lm")
    image.save(path, optimize=True)
