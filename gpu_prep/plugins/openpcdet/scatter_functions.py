"""The two `torch_scatter` reductions that OpenPCDet's dynamic voxel encoders call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def scatter_mean(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """The mean of each group along `dim`, or 0 for an empty group."""
    index, output = _prepare_reduction(src, index, dim, dim_size)
    return output.scatter_reduce(dim, index, src, "mean", include_self=False)


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Sequence[Tensor]:
    """Each group's maximum and its first position; for an empty group, 0 and `src.shape[dim]`."""
    index, output = _prepare_reduction(src, index, dim, dim_size)
    maxima = output.scatter_reduce(dim, index, src, "amax", include_self=False)
    return _MaxResult(maxima, functools.partial(_find_argmax, src.detach(), index, dim, maxima))


class _MaxResult(Sequence[Tensor]):
    """The pair (maxima, argmax). OpenPCDet never reads `argmax`, so it is computed on demand."""

    def __init__(self, maxima: Tensor, find_argmax: Callable[[], Tensor]) -> None:
        self.getters = (lambda: maxima), find_argmax

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Any:
        return self.getters[index]()


def _find_argmax(src: Tensor, index: Tensor, dim: int, maxima: Tensor) -> Tensor:
    length = src.shape[dim]
    positions = _expand_along(torch.arange(length, device=src.device), src, dim)
    positions = torch.where(src == maxima.gather(dim, index), positions, length)
    argmax = torch.full_like(maxima, length, dtype=torch.int64)
    return argmax.scatter_reduce_(dim, index, positions, "amin")


def _prepare_reduction(
    src: Tensor, index: Tensor, dim: int, dim_size: int | None
) -> tuple[Tensor, Tensor]:
    """`index` in the shape of `src`, and the zeroed output."""
    shape = list(src.shape)
    if dim_size is None:
        dim_size = int(index.max()) + 1 if index.numel() else 0
    shape[dim] = dim_size
    return _expand_along(index, src, dim), src.new_zeros(shape)


def _expand_along(index: Tensor, src: Tensor, dim: int) -> Tensor:
    leading = [1] * (dim % src.ndim) if index.ndim == 1 else []
    trailing = [1] * (src.ndim - index.ndim - len(leading))
    return index.reshape(*leading, *index.shape, *trailing).expand_as(src)


MEMBERS = {"scatter_mean": scatter_mean, "scatter_max": scatter_max}
