"""What each encoding means. Both backends, and every shape and name, follow from this table."""

from gpu_prep.core.specs import Encoding

ENCODINGS = {
    "raw": Encoding(),
    "mean": Encoding(averaged=True),
    "normalize": Encoding(normalized=True),
    "decorate": Encoding(from_mean=3, from_centre=3),
    "decorate-xy": Encoding(from_mean=3, from_centre=2),
    "decorate-legacy": Encoding(from_mean=3, from_centre=3, centred=True),
    "decorate-xy-legacy": Encoding(from_mean=3, from_centre=2, centred=True),
}


def list_channel_names(encoding: Encoding, columns: tuple[str, ...]) -> tuple[str, ...]:
    mean, centre = ([f"{axis}-{anchor}" for axis in "xyz"] for anchor in ("mean", "centre"))
    centre = centre[: encoding.from_centre]
    replaced = centre if encoding.centred else []
    return *replaced, *columns[len(replaced) :], *mean[: encoding.from_mean], *centre
