"""The report of `Statistics` as text."""

from typing import Any

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.tools.targets import TARGETS

MAX_POSITION_STEP_METRES = 0.05


def format_report(report: dict[str, Any], config: VoxelConfig) -> str:
    lines = [f"WARNING: {warning}" for warning in _list_warnings(report, config)]
    total = max(report["points"], 1)
    lines += [""] * bool(lines) + [f"{report['frames']:,} frames, {report['points']:,} points"]
    for reason, count in {"kept": report["kept"], **report["dropped"]}.items():
        lines.append(f"  {reason:<27}{count:>14,}{count / total:>9.2%}")

    lines += [
        "",
        f"{'Occupancy before any cap':<27}" + _format_cells(["median", "90%", "99%", "max", "cap"]),
    ]
    for key, cap in (
        ("voxels_per_frame", config.max_voxels),
        ("points_per_voxel", config.max_points_per_voxel),
    ):
        numbers = [f"{n:,}" for n in (*report[key].values(), cap)]
        lines.append(f"  {key.replace('_', ' '):<25}" + _format_cells(numbers))

    lines += ["", f"{'Channel':<27}" + _format_cells(["min", "max", "saturated", "codes"])]
    for channel in report["channels"]:
        extremes = ["-" if v is None else f"{v:.4g}" for v in (channel["min"], channel["max"])]
        usage = [f"{channel['saturated_share']:.2%}", str(channel["codes_in_use"] or "-")]
        suffix = "  collapsed" if channel["collapsed"] else ""
        lines.append(f"  {channel['name']:<25}" + _format_cells(extremes + usage) + suffix)

    lines += ["", *_format_suggestions(report["suggested"])]
    if report["left_out"]:
        lines += ["", *report["left_out"]]
    return "\n".join(lines)


def _format_suggestions(suggested: dict[str, Any]) -> list[str]:
    target = TARGETS[suggested["target"]]
    defaults = {"rounding": "nearest-even"} | ({} if target.has_zero_point else {"zero_point": 0})
    table = ", ".join(
        f"{key} = {value!r}"
        for key, value in suggested["quantization"].items()
        if value != defaults.get(key)
    )
    lines = [
        f"Suggested for --target {target.name}",
        f"  max_voxels = {suggested['max_voxels']}  (the fullest frame, and 10%)",
        f"  max_points_per_voxel = {suggested['max_points_per_voxel']}  "
        + (
            "(fixed in this target's kernels)" if target.has_fixed_slots else "(fits 99% of voxels)"
        ),
        f"  quantization = {{ {table} }}  (saturates nothing)",
    ]
    if narrow := suggested["channels_under_four_codes"]:
        lines += [
            f"  Even that leaves under four codes for {', '.join(narrow)}.",
            "  Train the model on channels of like ranges"
            + (", or in a float type below." if target.float_types else "."),
        ]
    lines += ["", f"{'Coarsest step in metres':<27}" + _format_cells(["x and y", "offsets"])]
    for dtype, steps in suggested["resolution"].items():
        numbers = ["-" if step is None else f"{step:.2g}" for step in steps.values()]
        name = "int8, as suggested" if dtype == "int8" else dtype
        lines.append(
            f"  {name:<25}{_format_cells(numbers)}  {_describe_resolution(steps)}".rstrip()
        )
    return lines


def _describe_resolution(steps: dict[str, float | None]) -> str:
    position, offset = steps["position"], steps["offset"]
    if position is None or position <= 0.01:
        return ""
    has_fine_offsets = offset is not None and offset <= 0.01
    return (
        "only the offsets resolve centimetres" if has_fine_offsets else "cannot resolve centimetres"
    )


def _format_cells(texts: list[str]) -> str:
    return "".join(f"{text:>11}" for text in texts)


def _list_warnings(report: dict[str, Any], config: VoxelConfig) -> list[str]:
    warnings = []
    if collapsed := [c["name"] for c in report["channels"] if c["collapsed"]]:
        warnings.append(f"every value of {', '.join(collapsed)} collapses to one int8 code")
    saturating = [c for c in report["channels"] if c["saturated"]]
    counts = ", ".join(f"{c['name']} ({c['saturated']:,})" for c in saturating)
    if saturating and config.dtype == "float16":
        warnings.append(f"values past 65,504 saturate float16 and become inf in {counts}")
    elif saturating:
        warnings.append(f"values saturate in {counts}")
    steps = report["resolution"]
    lacks_offsets = config.dtype == "float16" and steps["offset"] is None
    if (config.dtype == "bfloat16" or lacks_offsets) and (
        steps["position"] or 0
    ) > MAX_POSITION_STEP_METRES:
        warnings.append(
            f"{config.dtype} rounds the farthest x and y to steps of {steps['position']:.2g} m: "
            "it cannot resolve centimetres there, so train the model in this type too"
        )
    if overflow_count := report["frames_over_max_voxels"]:
        warnings.append(
            f"{overflow_count:,} frames have more than max_voxels = {config.max_voxels:,} voxels"
        )
    if not report["kept"]:
        warnings.append("no point is in range")
    return warnings
