"""The spellings under which files store a column."""

import functools
from collections.abc import Sequence

ALIASES = {
    "intensity": ("reflectance", "reflectivity", "remission", "i"),
    "time": ("t", "dt", "time_lag", "timestamp", "time_stamp", "gps_time"),
    "ring": ("laser_number", "laser_id", "channel"),
}
# Tried in order when no alias matches: the names of VeloView, ParaView and Livox.
_FALLBACKS = {
    "time": ("offset_time",),
    "ring": ("line",),
    **{
        axis: (f"points_m_xyz:{i}", f"points:{i}", f"points_{i}", f"point_{axis}")
        for i, axis in enumerate("xyz")
    },
}
_CANONICAL = {alias: name for name, aliases in ALIASES.items() for alias in aliases}


@functools.lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Remove letter case, comment markers, CloudCompare's `scalar_` and a unit of metres."""
    name = name.strip().lstrip("/#").strip().lower().removeprefix("scalar_")
    return name.removesuffix("(m)").removesuffix("[m]").strip().replace(" ", "_")


def get_canonical_name(name: str) -> str:
    return _CANONICAL.get(normalize_name(name), normalize_name(name))


def find_matches(requested: str, names: Sequence[str]) -> list[int]:
    """Return the indices in `names` of the closest spelling of `requested`."""
    for normalize in (str.strip, normalize_name, get_canonical_name):
        key = normalize(requested)
        if indices := [i for i, name in enumerate(names) if normalize(name) == key]:
            return indices
    for fallback in _FALLBACKS.get(get_canonical_name(requested), ()):
        if indices := [i for i, name in enumerate(names) if normalize_name(name) == fallback]:
            return indices
    return []


def has_xyz(names: Sequence[str]) -> bool:
    return all(find_matches(axis, names) for axis in "xyz")


def are_numbered(names: Sequence[str]) -> bool:
    """Whether they are 0, 1, 2 and so on, which pandas calls columns that have no names."""
    return len(names) >= 3 and all(name.strip() == str(i) for i, name in enumerate(names))
