"""Rewrite the tables and the chart of the manual from the results: python -m bench.report."""

import re
from collections.abc import Iterator
from pathlib import Path

from bench import step_report
from bench.tables import Results, format_table
from bench.voxel_cases import HORIZON_PILLARS, PRESETS, SIZES
from gpu_prep.config.encodings import ENCODINGS
from gpu_prep.core.checks import DTYPES

ROOT = Path(__file__).parents[1]
ORDERS = ("scan", "shuffled", "one cell")
PIPELINES = ("centerpoint-nuscenes", "pointpillars-kitti", "voxelnet-nuscenes")
HORIZON_J6_MS = (("7.98", "4.81"), ("11.78", "5.04"), ("20.43", "5.32"), ("30.22", "5.68"))
# The README's single ops: each one's case, and a description of its fastest peer.
OWN_FORM = " (our own form)"
HEADLINE_OPS = {
    "Voxelize, 271,156 points": ("preset centerpoint-nuscenes, scan", "spconv"),
    "Pillar encoder, inference": (
        "encoder, one layer, inference, centerpoint-nuscenes",
        "spconv and the compiled padded network" + OWN_FORM,
    ),
    "Augment with 40 boxes": ("augment ten sweeps, 40 boxes", "OpenPCDet's steps" + OWN_FORM),
    "BEV pool plan": ("plan, format 1", "geometry and argsort in torch" + OWN_FORM),
    "BEV pool, float32": ("pool float32, format 1", "torch's `embedding_bag`"),
}
# The tables that list cases against all of their peers, by the cases' names.
LISTS = {
    "all jobs": r"job|view transform|loader job|offline",
    "encoder": r"encoder",
    "sample": r"augment|depth maps|points in|move",
    "bev": r"pool |plan|scatter|dynamic|merge",
    "detection": r"match anchors|centre targets|box IoU|rotated NMS|convert",
    "drop-ins": r"drop-in",
    "quantize": r"quantize|dequantize|FakeQuantize|verify|export",
}


def format_cpu_tables(cpu: Results) -> dict[str, str]:
    presets = (
        [
            f"`{p}`",
            *(cpu.format_comparison(f"preset {p}, {o}", "spconv") for o in ORDERS[:2]),
            *cpu.format_floor_and_memory(f"preset {p}, scan"),
        ]
        for p in PRESETS
    )
    sizes = (
        [
            f"`{p}`",
            f"{n:,}",
            *(cpu.format_comparison(f"size {n:,}, {o}, {p}", "spconv") for o in ORDERS),
            *cpu.format_floor_and_memory(f"size {n:,}, scan, {p}"),
        ]
        for p in PIPELINES[::2]
        for n in SIZES
    )
    batches = (
        [
            case,
            cpu.format_comparison(case, "spconv"),
            cpu.format_time(case, "NumPy"),
            cpu.format_time(case, "collate"),
            _format_gain(cpu, case, "two cores"),
            _format_gain(cpu, case, "two processes"),
        ]
        for case in cpu.list_cases("batch")
    )
    pillars = (
        [f"{n:,}", cpu.format_time(f"{n:,} pillars"), *(f"{ms} ms" for ms in published)]
        for n, published in zip(HORIZON_PILLARS, HORIZON_J6_MS, strict=True)
    )
    ops = (
        [
            label,
            cpu.format_time(case),
            peer,
            f"**{min(cpu.compute_ratio(case, name) for name in cpu.list_peers(case)):.1f}x**",
        ]
        for label, (case, peer) in HEADLINE_OPS.items()
    )
    lists = {
        name: format_table(
            "Case | gpu-prep | The peer's time over ours | Floor | Peak memory",
            (
                [
                    case.removeprefix("job: "),
                    cpu.format_time(case),
                    cpu.format_peers(case),
                    *cpu.format_floor_and_memory(case),
                ]
                for case in sorted(cpu.list_cases(pattern))
            ),
        )
        for name, pattern in LISTS.items()
    }
    overhead = (
        [op, *(cpu.format_time("call overhead", f"{op}, {kind}") for kind in ("NumPy", "torch"))]
        for op in ("voxelize", "scatter", "plan", "pool")
    )
    return lists | {
        "ops": format_table("Op | gpu-prep | The fastest peer | Gain", ops),
        "scaling": format_table(
            "Call | A tenth | Usual size | Ten times | Usual floor | First call | Next process",
            _list_scaling_rows(Results("scaling.json"), Results("first-calls.json")),
        ),
        "presets": format_table("Preset | Scan order | Shuffled | Floor | Peak memory", presets),
        "sizes": format_table(
            "Preset | Points | Scan order | Shuffled | One cell | Floor | Peak memory", sizes
        ),
        "encodings": format_table(
            " | ".join(["Encoding", *DTYPES]),
            (
                [f"`{e}`", *(cpu.format_time(f"encoding {e}, {t}") for t in DTYPES)]
                for e in ENCODINGS
            ),
        ),
        "batches": format_table(
            "Case | torch | NumPy | Collate | Gain from two cores | From two processes", batches
        ),
        "pillars": format_table(
            "Pillars | gpu-prep, this CPU | Horizon J6 CPU | Horizon J6 DSP", pillars
        ),
        "plans": format_table(
            "View | Batch | Format 1, kept | Format 1, new | Format 2, kept | Format 2, new",
            (
                [
                    f"`{view}`",
                    batch,
                    *(cpu.format_time(c) for c in cpu.list_cases(f"pooling {view}, batch {batch}")),
                ]
                for view in ("bevfusion-nuscenes", "bevdet-nuscenes")
                for batch in (1, 4)
            ),
        ),
        "loaders": format_table(
            "Preset | No workers | 2 workers",
            (
                [f"`{p}`", *(_format_rate(cpu, f"loader, {n} workers, {p}", 64) for n in (0, 2))]
                for p in PIPELINES
            ),
        ),
        "overhead": format_table("Op | NumPy | torch", overhead),
        "processes": format_table(
            "Case | Time | Peak memory",
            (
                [r["case"], f"{r['seconds']} s", f"{r['peak_mb']} MB" if "peak_mb" in r else ""]
                for r in cpu.rows
                if "seconds" in r
            ),
        ),
    }


def _list_scaling_rows(sized: Results, first: Results) -> Iterator[list[str]]:
    for call in sized.list_cases(""):
        times = [sized.format_time(call, f"size {size}") for size in (0.1, 1, 10)]
        starts = (f"{first.get_row(call, None)[key]:.1f} s" for key in ("cold", "cached"))
        yield [call, *times, sized.format_time(call, "size 1", "floor_us"), *starts]


def _format_gpu_table(gpu: Results) -> str:
    rows = (
        [
            case.removeprefix("job: "),
            *(gpu.format_time(case, name) for name in ("gpu eager", "gpu graph replay")),
            gpu.format_time(case, "gpu eager", "floor_us"),
            "; ".join(f"{peer}: {gpu.format_time(case, peer)}" for peer in gpu.list_peers(case)),
        ]
        for case in sorted(gpu.list_cases(""))
        if gpu.format_time(case, "gpu eager")
    )
    return format_table("Case | Eager call | Graph replay | Floor | Peers", rows)


def _format_gain(cpu: Results, case: str, contender: str) -> str:
    return (
        f"{cpu.compute_ratio(case, 'gpu-prep', contender):.2f}x"
        if cpu.get_row(case, contender)
        else ""
    )


def _format_rate(cpu: Results, case: str, frames: int) -> str:
    rate = 1e6 * frames / cpu.get_row(case)["median_us"]
    return f"{rate:,.0f}/s ({cpu.compute_ratio(case, 'spconv'):.1f}x)"


def main() -> None:
    cpu_steps, gpu_steps = Results("steps-cpu.json"), Results("steps-gpu.json")
    headline = gpu_steps if gpu_steps.rows else cpu_steps
    tables = format_cpu_tables(Results("cpu.json")) | {
        "headline": step_report.format_step_table(headline),
        "gpu": _format_gpu_table(Results("gpu.json")),
    }
    for device, steps in (("cpu", cpu_steps), ("gpu", gpu_steps)):
        tables[f"{device} steps"] = step_report.format_step_table(steps)
        tables[f"{device} stages"] = step_report.format_stage_table(steps)
    for page in (ROOT / "README.md", ROOT / "docs" / "performance.md"):
        text = page.read_text()
        for name, table in tables.items():
            text = re.sub(rf"(<!-- {name} -->\n)(\|.*\n)*", rf"\g<1>{table}", text)
        page.write_text(text)
    step_report.draw_chart(headline, ROOT / "docs" / "images" / "speed.png")


if __name__ == "__main__":
    main()
