"""Read a pillar layer's parameters, if the kernels compute what calling the layer would."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import module as module_globals

from gpu_prep.ops.encode import Layer
from gpu_prep.ops.pillar_layer import NormOptions


class NaiveSyncBatchNorm1d(nn.BatchNorm1d):
    """mmdet3d's `naiveSyncBN1d`, where a pillar network folds it.

    Every process counts alike, whatever its number of rows, and the running variance is biased.
    """

    def forward(self, input: Tensor) -> Tensor:
        if _is_shared(self):
            raise ValueError(
                "norm 'naiveSyncBN1d' cannot span processes in a pillar network with a hooked or "
                "replaced layer; use norm_cfg type 'SyncBN'"
            )
        return super().forward(input)


_BATCH_NORM_FORWARDS = (
    nn.BatchNorm1d.forward,
    nn.SyncBatchNorm.forward,
    NaiveSyncBatchNorm1d.forward,
)


def has_hooks(module: Any) -> bool:
    """Whether calling `module` runs anything but its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or "forward" in module.__dict__
    )


def _is_shared(norm: Any) -> bool:
    if not (norm.training and isinstance(norm, (nn.SyncBatchNorm, NaiveSyncBatchNorm1d))):
        return False
    group = getattr(norm, "process_group", None)
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def read_layer(linear: Any, norm: Any) -> Layer | None:
    """None if either module is hooked, pruned, quantized, or of a class with its own `forward`."""
    if type(linear).forward is not nn.Linear.forward or has_hooks(linear):
        return None
    weight, bias = linear.weight, linear.bias
    if hasattr(type(weight), "__tensor_flatten__"):  # a subclass that defines its own arithmetic
        return None
    if norm is None:
        return Layer(weight, bias)
    # Each library has its own FrozenBatchNorm2d, which cannot be called on [P,C,T] values.
    is_frozen = type(norm).__name__ == "FrozenBatchNorm2d"
    if has_hooks(norm) or not (is_frozen or type(norm).forward in _BATCH_NORM_FORWARDS):
        return None
    parameters, eps = (weight, bias, norm.weight, norm.bias), float(norm.eps)
    mean, variance = norm.running_mean, norm.running_var
    if is_frozen or not (norm.training or mean is None):
        return Layer(*parameters, mean, variance, norm=NormOptions("running", eps))
    statistics, group = "local", None
    if _is_shared(norm):
        statistics = "averaged" if isinstance(norm, NaiveSyncBatchNorm1d) else "summed"
        group = getattr(norm, "process_group", None)
    options = NormOptions(statistics, eps, None if group is None else group.group_name)
    if not (norm.training and norm.track_running_stats):
        return Layer(*parameters, norm=options)
    batch_count = None if statistics == "averaged" else norm.num_batches_tracked
    return Layer(*parameters, mean, variance, batch_count, norm.momentum, options)
