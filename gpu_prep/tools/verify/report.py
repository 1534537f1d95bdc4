"""Checking every op whose output a dump holds, and reporting the results."""

from collections.abc import Callable, Mapping
from typing import Any

from PIL import Image

from gpu_prep.config.bev_view import BevView
from gpu_prep.tools import pictures
from gpu_prep.tools.verify.check import Check, Comparison, Hypothesis, override
from gpu_prep.tools.verify.diagnosis import CLOSE, Diagnosis, diagnose, merge_changes
from gpu_prep.tools.verify.dump import DESCRIPTION, Dump, DumpFormatError
from gpu_prep.tools.verify.frustum import Frustum
from gpu_prep.tools.verify.plan import PlanCheck
from gpu_prep.tools.verify.pool import PoolCheck
from gpu_prep.tools.verify.scatter import ScatterCheck
from gpu_prep.tools.verify.settings import Setup, diff_settings, format_flags, format_value
from gpu_prep.tools.verify.voxel_rows import lacks_padding
from gpu_prep.tools.verify.voxels import VoxelCheck

# The keys of a view that `--set` can change whatever the form of its file.
VIEW_KEYS = ("order", "quantization")


class Report:
    """`sides` names the two results, and `description` is the dump's, if it has one."""

    def __init__(self, setup: Setup, sides: str, description: Mapping[str, Any]) -> None:
        self.setup, self.sides, self.description = setup, sides, description
        self.lines: list[str] = []
        self.same = self._explained = True
        self._results: dict[str, Comparison] = {}
        self._causes: list[Hypothesis] = []
        self._recorded: list[Hypothesis] = []

    def check(self, frame: Any, dump: Dump, backend: str) -> None:
        """`frame` is a cloud, or the four matrices. Raises ValueError if it cannot compare."""
        self._compare_description(dump)
        if isinstance(self.setup.config, BevView):
            self._check_view(frame, dump, backend)
        else:
            self._check_cloud(frame, dump, backend)
        if self._causes and self._explained:
            self.lines.append(f"REPRODUCED WITH: {format_flags(merge_changes(self._causes))}")

    def picture(self) -> Image.Image:
        """Draw the ground plane of each op, with the cells that differ."""
        panels = []
        for name, result in self._results.items():
            occupied, mismatches = result.make_maps()
            count = mismatches.sum()
            state = f"{count:,} cells differ (red)" if count else "no cell differs"
            state += "; the differences lie elsewhere" * (not result.same and not count)
            title = f"{name}: {state}. Grey cells are occupied; x is right and y up"
            panels.append(pictures.draw_difference_map(title, occupied, mismatches))
        return pictures.tile_images(panels, 2)

    def _check_cloud(self, points: Any, dump: Dump, backend: str) -> None:
        tensors = dump.keys() & {"features", "coordinates"}
        if len(tensors) < 2 and ("canvas" not in dump or tensors == {"features"}):
            raise ValueError(
                "a dump must hold features and coordinates, or a canvas, as .bin, .npy or .txt; "
                "or name the files with --features and --coordinates"
            )
        if "features" in dump and lacks_padding(dump["features"], self.setup.config):
            self.lines.append("NOTE: the features have no padding, as with --set alignment=1.")
        if tensors:
            self._run("voxels", lambda setup: VoxelCheck(points, dump, setup, backend))
        if "canvas" in dump:
            self._run("canvas", lambda setup: ScatterCheck(points, dump, setup, backend))

    def _check_view(self, matrices: Any, dump: Dump, backend: str) -> None:
        if dump.keys().isdisjoint(("plan", "bev")):
            raise ValueError("for a BEV view, a dump must hold plan.bin or bev.bin, or their .npy")
        frustum, plan = Frustum(matrices, self.setup, backend), None
        if "plan" in dump:
            check = PlanCheck(frustum, dump["plan"])
            self._run("plan", lambda _: check)
            plan = check.plan
        if "bev" in dump:
            self._run("pooled grid", lambda setup: PoolCheck(frustum, plan, dump, setup, backend))

    def _run(self, name: str, make_check: Callable[[Setup], Check]) -> None:
        """An op is checked with the settings that explain the one before it."""
        setup = self.setup.apply_changes(merge_changes(self._causes))
        check, result, size_error = make_check(setup), None, None
        try:
            result = self._results[name] = check.compare(setup)
        except DumpFormatError as error:
            size_error = error
        subject = self.sides if name == "voxels" else f"for the {name}, {self.sides}"
        if result and result.same:
            self.lines.append(f"SAME: {subject} agree on {result.describe()}")
            return
        self.same = False
        diagnosis = diagnose(check, setup, result, self._recorded)
        if diagnosis is None:
            raise DumpFormatError(
                f"{size_error}. No other layout, alignment, type or capacity fits"
            )
        if result:
            self.lines.append(f"DIFFERENT: {subject} first differ at {result.describe()}")
        else:
            self.lines.append(f"DIFFERENT: {size_error}.")
            self._results[name] = diagnosis.result
        if diagnosis.result.same:
            self._causes += diagnosis.causes
            for index, (cause, changes) in enumerate(diagnosis.causes + diagnosis.alternatives):
                label = "CAUSE:" if index < len(diagnosis.causes) else "   OR:"
                self.lines.append(f"{label} {cause} ({format_flags(changes)})")
        else:
            self._report_unexplained(diagnosis, result)

    def _report_unexplained(self, diagnosis: Diagnosis, first: Comparison | None) -> None:
        """Report the closest attempt if it is needed to read the dump, or explains most of it."""
        self._explained = False
        self.lines.append("CAUSE: unknown. None of the usual mistakes reproduces the dump.")
        if first is None or _is_close(diagnosis.result, first):
            flags, rest = format_flags(merge_changes(diagnosis.causes)), diagnosis.result.describe()
            self.lines.append(f"CLOSEST: with {flags}, they still differ at {rest}")

    def _compare_description(self, dump: Dump) -> None:
        if not self.description:
            return
        if absent := [name for name in self.description["tensors"] if name not in dump]:
            self.lines.append(f"NOTE: {DESCRIPTION} lists {', '.join(absent)}, with no file here.")
        settings, recorded = self.setup.settings(), self.description["config"]
        changed_keys = diff_settings(settings, recorded) if recorded else {}
        if not changed_keys:
            return
        parts = []
        for key, pair in changed_keys.items():
            current, stored = map(format_value, pair)
            parts.append(f"other {key}" if len(stored) > 80 else f"{key} = {stored}, not {current}")
        self.lines.append(f"NOTE: {DESCRIPTION} has another config: {'; '.join(parts)}.")
        is_view = isinstance(self.setup.config, BevView)
        if all(key.startswith(VIEW_KEYS) if is_view else key != "columns" for key in changed_keys):
            keys = {key: value for key, (_, value) in changed_keys.items()}
            cause = f"the dump was made with the config in {DESCRIPTION}"
            self._recorded = [override(cause, **keys)]


def _is_close(attempt: Comparison, first: Comparison) -> bool:
    """An attempt that drops most of the rows has few mismatches, but explains nothing."""
    keeps_rows = 2 * len(attempt.used_rows) > len(first.used_rows)
    return keeps_rows and sum(attempt.score) <= CLOSE * sum(first.score)
