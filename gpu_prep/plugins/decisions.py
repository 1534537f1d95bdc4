"""The setting that disables the fast paths, and the log of what each plugin replaced."""

import logging
import os
import zlib
from typing import NamedTuple

FAST_PATHS_VARIABLE = "GPU_PREP_FAST_PATHS"
# Checksums of the logged lines. Child processes inherit them, and so do not repeat those lines.
_LOGGED_VARIABLE = "GPU_PREP_LOGGED_DECISIONS"
_MAX_DECISIONS = 256
_BOOLEANS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}

logger = logging.getLogger("gpu_prep.plugins")


class Decision(NamedTuple):
    """Whether a plugin replaced one step of the framework, and why."""

    step: str
    replaced: bool
    reason: str


_decisions: dict[str, Decision] = {}


def are_fast_paths_enabled() -> bool:
    """Read GPU_PREP_FAST_PATHS, which defaults to 1."""
    value = os.environ.get(FAST_PATHS_VARIABLE, "").strip() or "1"
    if value.lower() not in _BOOLEANS:
        raise ValueError(f"{FAST_PATHS_VARIABLE} must be 0 or 1, got {value!r}")
    return _BOOLEANS[value.lower()]


def decide(step: str, fallback_reason: str | None = None) -> bool:
    """Record and return whether `step` takes its fast path: it does without a `fallback_reason`."""
    if not are_fast_paths_enabled():
        fallback_reason = f"{FAST_PATHS_VARIABLE}=0"
    record(step, not fallback_reason, fallback_reason or "")
    return not fallback_reason


def record(step: str, replaced: bool, reason: str = "") -> None:
    """Store a decision, and log it unless this process or a parent has, or RANK is not 0."""
    _decisions.pop(step, None)
    _decisions[step] = Decision(step, replaced, reason)
    if len(_decisions) > _MAX_DECISIONS:
        del _decisions[next(iter(_decisions))]
    line = f"{'replaced' if replaced else 'not replaced'}: {step}" + f"; {reason}" * bool(reason)
    checksum = f"{zlib.crc32(line.encode()):x}"
    logged = os.environ.get(_LOGGED_VARIABLE, "").split()
    if checksum in logged or os.environ.get("RANK", "0") != "0":
        return
    os.environ[_LOGGED_VARIABLE] = " ".join([*logged[-_MAX_DECISIONS:], checksum])
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("gpu-prep: %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False
    logger.info(line)


def get_decisions() -> dict[str, Decision]:
    """The latest decision of this process for each step."""
    return dict(_decisions)


def clear_decisions() -> None:
    """Forget the stored decisions. Lines that were logged are still not repeated."""
    _decisions.clear()
