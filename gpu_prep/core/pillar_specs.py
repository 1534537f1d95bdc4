"""The arrays that the backends of the pillar encoder exchange.

A batch has K rows, one for each kept point, in P pillars. The rows of a pillar are consecutive, and
the pillars are in order. Arrays may have capacity for more than K rows or P pillars, so that the
host need not know either count. Kernels never read or write the excess.

A pillar with empty slots also has a *padding row*, which stands for all of them. Pillar p's padding
row has the index K + p. It is zero in the first layer's input, and is not stored there.
"""

from typing import NamedTuple

from gpu_prep.core.arrays import Array


class PillarIndex(NamedTuple):
    """Which rows belong to which pillar. Every array is int32."""

    starts: Array  # [P]: each pillar's first row
    sizes: Array  # [P]
    totals: Array  # [2]: P and K
    row_pillars: Array | None  # [K]: each row's pillar. Only the Triton backend uses it


class LayerInputs(NamedTuple):
    """A layer's input vector is a row, followed by the maxima of that row's pillar."""

    index: PillarIndex  # type: ignore[assignment]
    rows: Array  # float32 [K, at least F], and then any padding rows. Columns past F are zero
    maxima: Array | None  # float32 [P,F]; None for the first layer
    size: int  # D: the length of the input vector
    slots: int  # of a pillar; 0 for dynamic pillars, which have no padding row

    @property
    def width(self) -> int:
        """F: the length of a row."""
        return self.size if self.maxima is None else self.size // 2


class LayerParameters(NamedTuple):
    """Contiguous arrays of any floating-point type."""

    weight: Array  # [C,D]
    bias: Array | None  # [C], like the rest
    gamma: Array | None
    beta: Array | None


class LayerOutputs(NamedTuple):
    maxima: Array  # [P,C]
    rows: Array | None  # float32 [K + padding rows, C], if another layer follows
    argmax: Array | None  # int32 [P,C]: the row of each maximum, or -1 where the maximum is 0


class LayerGradient(NamedTuple):
    """The gradient of the loss with respect to a layer's outputs."""

    maxima: Array  # float32 [P,C]
    argmax: Array
    rows: Array | None  # float32, shaped as `LayerOutputs.rows`; None for the last layer
    activations: Array | None  # `LayerOutputs.rows`, for the derivative of the ReLU


class BatchSums(NamedTuple):
    """What the gradient through batch statistics needs, in float64."""

    moments: Array  # of this process
    products: Array  # the gradient products, summed over the processes that share the statistics
    averaged: bool  # each process's moments were divided by its row count before they were summed
