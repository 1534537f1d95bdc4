"""Let `torch.load(weights_only=True)` read the training state in MMEngine's checkpoints."""

import pickle
from types import ModuleType

from gpu_prep.plugins import compatibility

_STATISTICS = "min", "max", "current", "mean"


def allow_config_dict(module: ModuleType) -> None:
    """A dataset's `metainfo` from the config is saved as a `ConfigDict`."""
    compatibility.allow_checkpoint_types([module.ConfigDict])


def allow_history_buffer(module: ModuleType) -> None:
    """The logged scalars are `HistoryBuffer`s, whose methods are pickled as `getattr` calls.

    The builtin `getattr` would let a checkpoint reach any object, so a restricted one takes its
    name.
    """

    def get_statistic(owner: object, name: str) -> object:
        if owner is not module.HistoryBuffer or name not in _STATISTICS:
            raise pickle.UnpicklingError(
                f"a checkpoint may read only the methods {_STATISTICS} of HistoryBuffer, "
                f"got getattr({owner!r}, {name!r})"
            )
        return getattr(owner, name)

    allowed = module.HistoryBuffer, (get_statistic, "builtins.getattr")
    compatibility.allow_checkpoint_types(allowed)
