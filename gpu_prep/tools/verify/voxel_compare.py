"""Comparing a dump's voxels with the expected ones, and describing the first difference."""

import functools

import numpy as np

from gpu_prep.ops.voxels import DROP_REASONS
from gpu_prep.tools.verify import check
from gpu_prep.tools.verify.settings import Setup
from gpu_prep.tools.verify.voxel_model import Groups, Model, ravel_cells, unravel_cells
from gpu_prep.tools.verify.voxel_rows import Rows

MAP_CELLS = 2048  # the maximum side of the difference map
MAX_SAMPLED_POINTS = 256  # a larger cell is slow to match, and adds no information


class Pairing:
    """The reference voxel that corresponds to each of the dump's rows.

    `backend` is a backend's own result. Without it, the model says what is expected.
    """

    def __init__(self, model: Model, setup: Setup, dump_rows: Rows, backend: Rows | None) -> None:
        self.model, self.setup, self.dump_rows, self.backend = model, setup, dump_rows, backend
        self.config = config = setup.config
        self.unordered = setup.match == "unordered"
        if backend is None:
            self.groups = model.group_points(setup, capped=not self.unordered)
        else:
            assert backend.num_points is not None and backend.dropped is not None
            keys = ravel_cells(backend.coordinates[: backend.count], config)
            sizes = backend.num_points[: backend.count].astype(int)
            self.groups = Groups(keys, sizes, np.empty(0, int), backend.dropped)
        self.count = min(len(self.groups.keys), config.max_voxels)
        self.dropped = self.groups.dropped
        self.keys = ravel_cells(dump_rows.coordinates, config)
        rows = len(dump_rows.coordinates if dump_rows.features is None else dump_rows.features)
        self.voxel_of_row = np.full(rows, -1)
        if setup.match == "order":
            self._pair_by_number()
        else:
            self._pair_by_cell()
        self.paired = np.flatnonzero(self.voxel_of_row >= 0)

    def _pair_by_number(self) -> None:
        shared = np.arange(min(self.count, len(self.keys)))
        self.voxel_of_row[shared] = shared
        self.misplaced = shared[self.keys[shared] != self.groups.keys[shared]]
        self.missing = np.arange(len(shared), self.count)
        if self.config.spec.packed and "stale-rows" not in self.setup.assumed:
            self.misplaced = np.append(self.misplaced, np.arange(self.count, len(self.keys)))

    def _pair_by_cell(self) -> None:
        used, groups = self.dump_rows.find_used_rows(self.config), self.groups
        voxels, first = groups.find_first(self.keys[used])
        self.voxel_of_row[used[first]] = voxels
        self.misplaced = used[self.voxel_of_row[used] < 0]
        absent = np.ones(len(groups.keys), bool)
        absent[voxels[voxels >= 0]] = False
        corner = groups.find(np.zeros(1, int))[0]
        if self.dump_rows.count is None and corner >= 0 and absent[corner]:
            # A voxel at (0, 0) whose codes are all the zero point looks like an unused row.
            for row in np.flatnonzero(self.keys == 0)[:1]:
                self.voxel_of_row[row], absent[corner] = corner, False
        overflow_count = len(groups.keys) - self.count  # any of the cells may be the dropped ones
        self.missing = np.flatnonzero(absent)[overflow_count:]
        if self.unordered:
            self._account_for_absent(np.flatnonzero(absent), overflows=overflow_count > 0)

    def _account_for_absent(self, absent: np.ndarray, overflows: bool) -> None:
        """Recount the dropped points. If cells merge, add the absent cells to the last voxel."""
        groups, last = self.groups, min(self.count, len(self.voxel_of_row)) - 1
        merges = overflows and self.config.overflow != "drop" and self.voxel_of_row[last] >= 0
        if merges:
            voxel = self.voxel_of_row[last]
            joined = groups.gather_points(np.append(absent, voxel))[0]
            self.voxel_of_row[last] = len(groups.keys)
            self.groups = groups = Groups(
                np.append(groups.keys, groups.keys[voxel]),
                np.append(groups.sizes, len(joined)),
                np.append(groups.members, joined),
                groups.dropped,
            )
        totals = groups.sizes[self.voxel_of_row[self.voxel_of_row >= 0]]
        past_slots = (totals - self.config.max_points_per_voxel).clip(0).sum()
        past_voxels = 0 if merges else groups.sizes[absent].sum()
        self.dropped = np.array([*groups.dropped[:2], past_voxels, past_slots])

    def count_points(self, rows: np.ndarray) -> np.ndarray:
        """Return the expected point count of each of these paired rows."""
        return self.groups.sizes[self.voxel_of_row[rows]].clip(max=self.config.max_points_per_voxel)


class VoxelComparison(Pairing):
    """The mismatches of the paired rows in `subset`."""

    def compare(self, subset: check.RowSubset) -> check.Comparison:
        rows = np.arange(len(self.voxel_of_row))
        rows = rows if subset is None else subset[subset < len(rows)]
        if subset is not None and self.unordered:
            sizes = np.append(self.groups.sizes, 0)[self.voxel_of_row[rows]]
            rows = rows[sizes <= MAX_SAMPLED_POINTS]
        paired = self.voxel_of_row[rows] >= 0
        self.rows, self.voxels = rows[paired], self.voxel_of_row[rows[paired]]
        # Unused rows are compared only when voxels are paired by index.
        strict = self.setup.match == "order" and "stale-rows" not in self.setup.assumed
        self.unused = rows[~paired] if strict and not self.config.spec.packed else rows[:0]
        self.faults = np.zeros(len(self.rows), int)  # the wrong values of each row
        self.stale = self._count_stale_values()
        self.counts = self._compare_counts()
        if self.dump_rows.features is not None:
            self.actual = self.dump_rows.take(self.rows)
            self.mismatches = self._compare_features()
            width = self.mismatches.shape[1] * self.mismatches.shape[2]
            self.faults = _count_set(self.mismatches.reshape(len(self.rows), width))
        miscounted = sum(len(indices) for indices, _, _ in self.counts.values())
        # Otherwise a hypothesis that drops most voxels would have few mismatches.
        miscounted += int(np.abs(np.subtract(*self.counts.get("count", (0, 0, 0))[1:])).sum())
        structure = len(self.misplaced) + len(self.missing) + miscounted
        score = structure, int(self.faults.sum() + self.stale.sum())
        mismatches = np.concatenate([self.rows[self.faults > 0], self.unused[self.stale > 0]])
        text = self._describe_difference if any(score) else self._describe_agreement
        return check.Comparison(score, mismatches, self.rows, text, self._make_maps)

    @functools.cached_property
    def expected(self) -> np.ndarray:
        slots = self.actual.shape[1]
        if self.backend is None:
            return self.model.compute_features(self.setup, self.groups, self.voxels, slots)
        assert self.backend.features is not None
        voxels = slice(len(self.voxels)) if self.setup.match == "order" else self.voxels
        return self.backend.features[voxels, :slots]

    def _compare_features(self) -> np.ndarray:
        """Return a mismatch mask [rows, slots, C]; or when unordered, [rows, slots, 1]."""
        actual, stale = self.actual, "stale-slots" in self.setup.assumed
        sizes = self.count_points(self.rows).clip(max=self.config.spec.rows)
        empty = np.arange(self.actual.shape[1]) >= sizes[:, None]
        if not self.unordered:
            mismatches = check.find_mismatches(self.expected, self.actual, self.setup)
            return mismatches & ~empty[..., None] if stale else mismatches
        from gpu_prep.tools.verify.unordered import find_unmatched_slots  # it imports Numba

        mismatches = find_unmatched_slots(self.model, self.setup, self.groups, self.voxels, actual)
        if not stale:
            indices = np.flatnonzero(self._is_nonempty(self.actual) & empty[..., None])
            mismatches.flat[indices // self.actual.shape[2]] = True
        return mismatches[..., None]

    def _is_nonempty(self, features: np.ndarray) -> np.ndarray:
        return features.view(f"i{features.itemsize}") != self.config.spec.conversion.zero_point

    def _count_stale_values(self) -> np.ndarray:
        """Return the number of unexpected values in each unused row."""
        dump_rows, stale = self.dump_rows, np.zeros(len(self.unused), int)
        listed = self.unused[self.unused < len(dump_rows.coordinates)]
        blank = (0, *[self.config.spec.unused_coordinate] * 3)[-dump_rows.coordinates.shape[1] :]
        stale[: len(listed)] = (dump_rows.coordinates[listed] != blank).any(axis=1)
        if dump_rows.num_points is not None:
            stale[: len(listed)] += dump_rows.num_points[listed] != 0
        if dump_rows.features is not None and len(self.unused):
            mask = self._is_nonempty(dump_rows.take(self.unused))
            stale += _count_set(mask.reshape(len(stale), -1))
        return stale

    def _compare_counts(self) -> dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Return each count tensor's mismatched indices, with the expected and actual values."""
        dump_rows, counts = self.dump_rows, {}
        count, sizes = self.count, self.count_points(self.paired)
        if "uncapped-counts" in self.setup.assumed:
            cells = self.model.group_points(self.setup, capped=False)
            voxel = cells.find(self.groups.keys[self.voxel_of_row[self.paired]])
            if dump_rows.count == len(cells.keys):
                count = dump_rows.count
            if dump_rows.num_points is not None:
                uncapped = cells.sizes[voxel] == dump_rows.num_points[self.paired]
                sizes = np.where(uncapped, cells.sizes[voxel], sizes)
        for name, indices, expected, actual in (
            ("count", np.arange(1), np.array([count]), dump_rows.count),
            ("num_points", self.paired, sizes, dump_rows.num_points),
            ("dropped", np.arange(4), self.dropped, dump_rows.dropped),
        ):
            if actual is not None:
                values = np.atleast_1d(actual)[indices]
                mismatches = values != expected
                counts[name] = indices[mismatches], expected[mismatches], values[mismatches]
        return counts

    def _describe_agreement(self) -> str:
        names = ["features"] * (self.dump_rows.features is not None) + ["coordinates", *self.counts]
        how = check.describe_tolerance(self.setup, self.config.dtype)
        if self.unordered:
            how = f"in some order and {how}".removesuffix(" and byte for byte")
        return f"all {self.count:,} voxels, {how} ({', '.join(names)})"

    def _describe_difference(self) -> str:
        totals = []
        if self.dump_rows.features is not None:
            unit = "slots" if self.unordered else "feature values"
            totals.append(f"{self.faults.sum():,} of {self.mismatches.size:,} {unit}")
        moved = len(self.misplaced) + len(self.missing)
        totals.append(f"{moved:,} of {max(self.count, moved):,} coordinates")
        totals += [
            f"{len(indices):,} of {name}" if name != "count" else "the count"
            for name, (indices, _, _) in self.counts.items()
            if len(indices)
        ]
        totals += [f"{np.count_nonzero(self.stale):,} unused rows"] * bool(self.stale.any())
        listed = " and ".join(filter(None, (", ".join(totals[:-1]), totals[-1])))
        return f"{self._describe_first()}\nIn all, {listed} differ."

    def _describe_first(self) -> str:
        mismatches = self.rows[self.faults > 0]
        if self.setup.match != "order" and len(self.counts.get("count", [()])[0]):
            return self._describe_count("count")
        if len(self.missing) and (self.setup.match != "order" or not len(self.misplaced)):
            voxel = self.missing[0]
            where = self._format_voxel(voxel, voxel)
            return f"{where}, which is missing from the other.\n{self._describe_source(voxel, 0)}"
        if len(self.misplaced) and (self.misplaced[0] <= mismatches[:1]).all():
            row = self.misplaced[0]
            voxel, cell = self.voxel_of_row[row], _format_cell(self.dump_rows.coordinates[row])
            if voxel >= 0:
                where = self._format_voxel(row, voxel)
                return f"{where}: the other has it at {cell}.\n{self._describe_source(voxel, 0)}"
            repeats = self.keys[row] in self.keys[self.paired]
            fault = "repeats a cell" if repeats else "is not expected"
            return f"the other's voxel {row} at {cell}, which {fault}."
        if len(mismatches):
            return self._describe_value(int(np.argmax(self.faults > 0)))
        for name, (indices, _, _) in self.counts.items():
            if len(indices):
                return self._describe_count(name)
        return f"voxel {self.unused[self.stale > 0][0]}, which should be unused."

    def _describe_value(self, index: int) -> str:
        row, voxel = self.rows[index], self.voxels[index]
        slot, channel = np.argwhere(self.mismatches[index])[0].tolist()
        where = f"{self._format_voxel(row, voxel)}, slot {slot}"
        if self.unordered:
            values = ", ".join(map(str, self.actual[index, slot]))
            held = self.groups.sizes[voxel]
            return f"{where}: ({values}) is none of that cell's {held:,} points, or repeats one."
        element, name = (index, slot, channel), self.config.channel_names[channel]
        source = self._describe_source(voxel, slot)
        values = check.describe_values(self.expected[element], self.actual[element])
        return f"{where}, channel {channel} ({name}): {values}.\n{source}"

    def _describe_count(self, name: str) -> str:
        index, expected, actual = (array[0] for array in self.counts[name])
        reason = f" ({DROP_REASONS[index]})" if name == "dropped" else ""
        return f"{name}[{index}]{reason}: expected {expected}, found {actual}."

    def _format_voxel(self, number: int, voxel: int) -> str:
        cell = unravel_cells(self.groups.keys[voxel], self.config)
        return f"voxel {number} at {_format_cell(cell[-self.dump_rows.coordinates.shape[1] :])}"

    def _describe_source(self, voxel: int, slot: int) -> str:
        groups = self.groups if self.backend is None else self.model.group_points(self.setup)
        if slot >= groups.sizes[voxel]:
            return "That slot holds no point."
        index = groups.members[groups.starts[voxel] + slot]
        values = zip(self.config.columns, self.model.points[index], strict=True)
        return f"Source: point {index} ({', '.join(f'{name}={v!s}' for name, v in values)})."

    def _make_maps(self) -> tuple[np.ndarray, np.ndarray]:
        keys = self.groups.keys
        miscounted = self.counts.get("num_points", [self.rows[:0]])[0]
        rows = np.concatenate([self.rows[self.faults > 0], miscounted, self.misplaced])
        voxels = self.voxel_of_row[rows]
        mismatches = keys[voxels[voxels >= 0]], keys[self.missing], self.keys[self.misplaced]
        shrink = -(-max(self.config.canvas_size) // MAP_CELLS)
        maps = np.zeros((2, *(-(-length // shrink) for length in self.config.canvas_size)), bool)
        for plane, cells in zip(maps, (keys, np.concatenate(mismatches)), strict=True):
            plane[tuple(unravel_cells(cells[cells >= 0], self.config)[:, 2:].T // shrink)] = True
        return maps[0], maps[1]


def _count_set(flags: np.ndarray) -> np.ndarray:
    """Count by row. Most rows have none, which `any` finds much faster than a sum."""
    counts, rows = np.zeros(len(flags), int), np.flatnonzero(flags.any(axis=1))
    counts[rows] = flags[rows].sum(axis=1, dtype=np.int32)
    return counts


def _format_cell(cell: np.ndarray) -> str:
    return f"({', '.join(('batch', 'z', 'y', 'x')[-len(cell) :])}) = {tuple(cell.tolist())}"
