"""The check of voxelize, and the common faults of a device's voxelizer."""

import contextlib
import itertools
import math
from collections.abc import Iterator

import numpy as np

from gpu_prep.config.voxel_config import CHOICES, VoxelConfig
from gpu_prep.core import checks
from gpu_prep.ops.voxelize import voxelize_from_host
from gpu_prep.tools.verify import check, conversion
from gpu_prep.tools.verify.check import Hypotheses, Hypothesis, assume, override
from gpu_prep.tools.verify.dump import Dump, DumpFormatError, wrap_arrays
from gpu_prep.tools.verify.settings import Setup
from gpu_prep.tools.verify.voxel_compare import Pairing, VoxelComparison
from gpu_prep.tools.verify.voxel_model import CELL_FAULTS, Model
from gpu_prep.tools.verify.voxel_rows import read_rows

INTENSITY_MAXIMA = (1, 100, 255, 256, 65535)
MAX_PERMUTED_COLUMNS = 8
CAUSES = {
    "bounds": "the device has another rule for what is in range",
    "overflow": "the device has another rule for cells past max_voxels",
    "encoding": "the device has another encoding",
    "num_points_dtype": "num_points has another type",
}
RENUMBERED = Hypothesis("the device numbers the voxels in another order", {"match": "coordinate"})
UNORDERED = Hypothesis(
    "the device orders and chooses the points of a voxel in its own way, as atomics do",
    {"match": "unordered"},
)


class VoxelCheck(check.Check):
    def __init__(self, points: np.ndarray, dump: Dump, initial_setup: Setup, backend: str) -> None:
        self.model, self.dump, self.backend = Model(points), dump, backend
        self.initial_setup = initial_setup

    def compare(self, setup: Setup, subset: check.RowSubset = None) -> check.Comparison:
        dump_rows, backend_rows = read_rows(self.dump, setup), None
        if setup is self.initial_setup and not setup.assumed and setup.match != "unordered":
            out = voxelize_from_host([self.model.points], setup.config, self.backend)
            backend_rows = read_rows(wrap_arrays(out.arrays()), setup)
        return VoxelComparison(self.model, setup, dump_rows, backend_rows).compare(subset)

    def list_faults(self, setup: Setup) -> Hypotheses:
        yield from conversion.list_faults(setup, setup.config.dtype)
        yield from _list_groupings(setup.config)
        yield from _list_encodings(setup.config)
        yield from _list_layouts(setup.config, self.dump)
        if setup.match == "order" and self._is_renumbered(setup):
            yield RENUMBERED
            yield from (_combine(other, RENUMBERED) for other in _list_groupings(setup.config))
            yield _combine(assume("swapped-coordinates"), UNORDERED)

    def fit_parameters(self, setup: Setup) -> Hypotheses:
        dump_rows, config = read_rows(self.dump, setup), setup.config
        pairing = Pairing(self.model, setup, dump_rows, None)
        if config.quantization and dump_rows.features is not None and dump_rows.features.size:
            yield conversion.override_zero_point(_find_mode(dump_rows.features))
        if dump_rows.features is None or len(pairing.misplaced) or "channels" in setup.assumed:
            return
        values, dump_values = _pair_values(pairing)
        if not len(values):
            return
        if config.quantization:
            for channels in dict.fromkeys((config.channels, len(config.columns), 3)):
                pairs = values[:, :channels].ravel(), dump_values[:, :channels].ravel()
                if fitted := list(conversion.fit_parameters(*pairs, config.quantization)):
                    yield from fitted
                    break
        sample = check.sample_evenly(np.arange(len(values)), 20_000)
        yield from _fit_channel_order(values[sample], dump_values[sample], setup)
        yield from _fit_intensity(values[sample], dump_values[sample], setup)

    def list_relaxations(self, setup: Setup) -> Hypotheses:
        yield from map(assume, ("stale-rows", "stale-slots", "uncapped-counts"))
        yield from [RENUMBERED] * (setup.match == "order") + [UNORDERED]
        yield from check.list_tolerances(setup.config.dtype, (1e-6, 1e-5, 1e-4))

    def _is_renumbered(self, setup: Setup) -> bool:
        """Whether most voxels have another index than expected."""
        try:
            pairing = Pairing(self.model, setup, read_rows(self.dump, setup), None)
        except DumpFormatError:
            return False
        return 2 * len(pairing.misplaced) > pairing.count


def _combine(first: Hypothesis, second: Hypothesis) -> Hypothesis:
    return Hypothesis(f"{first.cause}; and {second.cause}", {**first.changes, **second.changes})


def _list_choices(config: VoxelConfig, key: str) -> Hypotheses:
    return check.list_alternatives(CAUSES[key], f"set {key}", CHOICES[key], getattr(config, key))


def _list_groupings(config: VoxelConfig) -> Hypotheses:
    yield from _list_choices(config, "bounds")
    yield from _list_choices(config, "overflow")
    yield from map(assume, (*CELL_FAULTS, "swapped-coordinates"))
    if config.max_points:
        yield override("the device reads past max_points", max_points=None)
    swapped = assume("columns", ",".join(("y", "x", *config.columns[2:])))
    yield swapped._replace(cause="x and y are swapped in the points that the device reads")


def _list_encodings(config: VoxelConfig) -> Hypotheses:
    if not config.spec.encoding.copies:
        yield assume("reciprocal-features")
    yield from _list_choices(config, "encoding")
    names = config.columns
    orders = [(*names[2::-1], *names[3:]), (*names[3:], *names[:3])]
    for first, second in itertools.combinations(range(2, min(len(names), MAX_PERMUTED_COLUMNS)), 2):
        order = list(names)
        order[first], order[second] = names[second], names[first]
        orders.append(tuple(order))
    yield from (assume("columns", ",".join(o)) for o in dict.fromkeys(orders) if o != names)
    if config.spec.encoding.normalized and len(names) > 3:
        yield from (_override_intensity_range(0, top) for top in INTENSITY_MAXIMA)
    elif "intensity" in names:
        for top in INTENSITY_MAXIMA[1:]:
            yield assume("intensity-divisor", str(top))
            yield from (assume("intensity-factor", f"{factor:.9g}") for factor in (top, 1 / top))


def _override_intensity_range(low: float, high: float) -> Hypothesis:
    return override("the device has another intensity range", intensity_range=[low, high])


def _list_layouts(config: VoxelConfig, dump: Dump) -> Hypotheses:
    """Yield each with the alignment, type or capacity that the files' sizes suggest."""
    for alignment in _list_alignments(config, dump):
        yield override("the dump has another alignment", alignment=alignment)
    for layout in CHOICES["layout"]:
        with contextlib.suppress(ValueError):  # the config allows no such layout
            if layout != config.layout:
                alignments = _list_alignments(config.replace(layout=layout), dump)
                yield override(check.OTHER_LAYOUT, layout=layout)
                for alignment in alignments:
                    yield override(check.OTHER_LAYOUT, layout=layout, alignment=alignment)
    if not config.spec.encoding.averaged and config.layout != "flat":
        yield from (assume("axes", "".join(axes)) for axes in itertools.permutations("mtc"))
    for dtype in checks.DTYPES:
        if dtype != config.dtype:
            gained = {"quantization.multiplier": 1} if dtype == "int8" else {}
            lost = {"quantization": None} if config.dtype == "int8" else {}
            yield override("the features have another type", dtype=dtype, **gained, **lost)
    yield from _list_capacities(config, dump)


def _count_elements(dump: Dump, name: str, dtype: str) -> int:
    try:
        return len(dump[name].values(dtype))
    except (KeyError, DumpFormatError):
        return 0


def _list_alignments(config: VoxelConfig, dump: Dump) -> Iterator[int | list[int]]:
    """Yield the simplest alignment for each padding of M and T that gives the features' size."""
    size = _count_elements(dump, "features", config.dtype)
    m, t = config.max_voxels, config.max_points_per_voxel
    if config.layout not in ("ctm", "cmt") or size == math.prod(config.shapes(1, 0)[0]):
        return

    def find_alignment(length: int, padded: int) -> int:
        steps = (2**power for power in range(13))
        return next((step for step in steps if -(-length // step) * step == padded), padded)

    for slots in range(t, t + 257):
        rows, rest = divmod(size, slots * config.channels)
        if not rest and m <= rows < m + 4096:
            pair = [find_alignment(m, rows), find_alignment(t, slots)]
            yield pair[0] if slots == t and config.layout == "ctm" else pair


def _list_capacities(config: VoxelConfig, dump: Dump) -> Hypotheses:
    """Yield other capacities, and other forms of the coordinates and the counts."""
    spec, cells = config.spec, _count_elements(dump, "coordinates", "int32")
    rows = cells // spec.coordinate_width
    if rows != config.max_voxels:
        yield override("the device has another max_voxels", max_voxels=rows)
    row_size = (rows if spec.packed else spec.feature_rows) * config.channels
    lengths = {_count_elements(dump, "features", config.dtype) // max(row_size, 1)}
    if _count_elements(dump, "num_points", "int32"):  # the only evidence if T is aligned or absent
        lengths.add(int(dump["num_points"].values("int32").max()))
    for slots in sorted(lengths - {config.max_points_per_voxel}):
        yield override("the device has another max_points_per_voxel", max_points_per_voxel=slots)
    if cells // config.max_voxels != spec.coordinate_width:
        cause = "the coordinates have another form"
        yield override(cause, coordinate_width=cells // config.max_voxels)
    if "num_points" in dump:
        yield from _list_choices(config, "num_points_dtype")


def _find_mode(codes: np.ndarray) -> int:
    """Most slots are empty, so in any layout this is likely to be the zero point."""
    sample = codes[check.sample_evenly(np.arange(len(codes)), 256)]
    return int(np.bincount(sample.ravel().astype(int) + 128).argmax()) - 128


def _pair_values(pairing: Pairing) -> list[np.ndarray]:
    """Return the reference's float32 values and the dump's converted values, each [K,C]."""
    rows, groups = pairing.paired, pairing.groups
    if pairing.unordered:  # only the voxels that kept all of their points
        rows = rows[groups.sizes[pairing.voxel_of_row[rows]] <= pairing.config.max_points_per_voxel]
    voxels = pairing.voxel_of_row[rows]
    values, voxel_indices, slot = pairing.model.compute_values(pairing.setup, groups, voxels)
    assert pairing.dump_rows.features is not None
    dump_values = pairing.dump_rows.features[rows[voxel_indices], slot]
    if not pairing.unordered or not len(rows):
        return [values, dump_values]
    # In whatever order, a voxel's least value became its least code, and likewise its greatest.
    starts = np.flatnonzero(slot == 0)
    bounds = np.minimum.reduceat, np.maximum.reduceat
    return [np.concatenate([bound(a, starts) for bound in bounds]) for a in (values, dump_values)]


def _fit_channel_order(values: np.ndarray, dump_values: np.ndarray, setup: Setup) -> Hypotheses:
    config, bits = setup.config, f"u{dump_values.itemsize}"
    expected = conversion.convert(values, config.dtype, config.quantization, setup.assumed)
    order: list[int] = []
    for index, actual in enumerate(dump_values.view(bits).T):
        votes = 2 * (expected.view(bits) == actual[:, None]).sum(axis=0)
        votes[index] += 1  # a tie keeps the channel at its index
        votes[order] = -1
        order.append(int(votes.argmax()))
    if order != sorted(order):
        yield assume("channels", ",".join(config.channel_names[channel] for channel in order))


@np.errstate(all="ignore")
def _fit_intensity(values: np.ndarray, dump_values: np.ndarray, setup: Setup) -> Hypotheses:
    """Estimate the scaling by regressing the dump's intensities on the reference's."""
    config, normalized = setup.config, setup.config.spec.encoding.normalized
    if len(config.columns) < 4 or not (normalized or "intensity" in config.columns):
        return
    column = 3 if normalized else config.columns.index("intensity")
    expected, actual = values[:, column].astype(float), dump_values[:, column].astype(float)
    usable = np.isfinite(expected + actual)
    if q := config.quantization:
        usable &= (actual > -128) & (actual < 127)
        actual = (actual - q.zero_point) * q.step
    expected, actual = expected[usable], actual[usable]
    if len(expected) < 2:
        return
    slope = np.cov(expected, actual, bias=True)[0, 1] / expected.var()
    if not 1e-9 < slope < 1e9:
        return
    for digits in range(1, 7):
        if normalized:
            span = config.spec.span[3] / slope
            low = config.spec.origin[3] - (actual.mean() - slope * expected.mean()) * span
            decimals = digits - 1 - math.floor(math.log10(span))
            ends = (round(float(end), decimals) + 0 for end in (low, low + span))
            yield _override_intensity_range(*ends)
        else:
            yield assume("intensity-divisor", f"{1 / slope:.{digits}g}")
            yield assume("intensity-factor", f"{slope:.{digits}g}")
