"""Reading a plan's tables, and a strided [B,N,fH,fW,K] input in place."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Strides(NamedTuple):
    """Within one sample, in elements."""

    camera: int
    row: int
    column: int
    step: int


def get_strides(array: torch.Tensor) -> Strides:
    """An axis of length 1 may have any stride, even one that an int32 does not hold."""
    return Strides(*[step & 0x7FFFFFFF for step in array.stride()[1:]])


@triton.jit
def split_pixel(pixel: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """The camera, row and column of a pixel as a plan numbers it."""
    pixel = pixel.to(tl.uint32)
    camera, row, column = pixel // (HEIGHT * WIDTH), pixel // WIDTH % HEIGHT, pixel % WIDTH
    return camera.to(tl.int32), row.to(tl.int32), column.to(tl.int32)


@triton.jit
def compute_pixel_offset(
    camera: tl.tensor, row: tl.tensor, column: tl.tensor, strides: Strides
) -> tl.tensor:
    return camera * strides.camera + row * strides.row + column * strides.column


@triton.jit
def to_output_cell(cell: tl.tensor, extent: tl.tuple, SWAP_XY: tl.constexpr) -> tl.tensor:
    """A plan's cell, numbered as a channels-last output stores them."""
    if SWAP_XY:
        nx, ny, nz = extent
        cell = (cell // nz % ny * nx + cell // (nz * ny)) * nz + cell % nz
    return cell


@triton.jit
def load_cell_span(spans_ptr: tl.tensor, cell: tl.tensor, mask: tl.tensor) -> tuple:
    """Where a cell's entries begin, and how many they are."""
    span = tl.load(spans_ptr.to(tl.pointer_type(tl.int64)) + cell, mask, other=0)
    return span.to(tl.int32), (span >> 32).to(tl.int32) - span.to(tl.int32)
