"""Stream compaction: keep the elements that satisfy a predicate, in order and with no branch."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpu_prep.cpu.simd.intrinsics import (
    LANES,
    build_loop,
    call_llvm,
    cgutils,
    has_feature,
    load_vector,
    shuffle,
    splat,
    store_vector,
)


@intrinsic
def compact(
    typing_context: Any, tests: Any, limit: Any, count: Any, sources: Any, targets: Any, end: Any
) -> Any:
    """Append `source[i]` to its target at `end`, for each i below `count` with `tests[i] < limit`.

    Returns the new end. All are unsigned arrays with LANES elements to spare, which may be
    overwritten. A target may be its piece_bits source, with an `end` of 0.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        test_array, bound, stop, source_arrays, target_arrays, first_end = arguments
        intp, cursor = cgutils.intp_t, cgutils.alloca_once_value(builder, first_end)
        with build_loop(builder, intp(0), stop, LANES, unroll=False) as first:
            values = load_vector(context, builder, tests, test_array, first, LANES)
            below = builder.icmp_unsigned("<", values, splat(builder, bound, LANES))
            vectors = [
                load_vector(context, builder, array_type, array, first, LANES)
                for array_type, array in zip(
                    sources, cgutils.unpack_tuple(builder, source_arrays), strict=True
                )
            ]
            lists = list(
                zip(targets, cgutils.unpack_tuple(builder, target_arrays), vectors, strict=True)
            )
            append(context, builder, below, builder.sub(stop, first), lists, cursor)
        return builder.load(cursor)

    return types.intp(tests, tests.dtype, types.intp, sources, targets, types.intp), generate


def append(context: Any, builder: Any, mask: Any, remaining: Any, lists: Any, cursor: Any) -> None:
    """For use in an intrinsic: compact the first `remaining` lanes by `mask`, at `cursor`.

    Each of `lists` is an array's type, that array, and a vector for it.
    """
    intp = cgutils.intp_t
    lanes = call_llvm(builder, "llvm.smin.i64", intp, [remaining, intp(LANES)])
    valid_bits = builder.sub(builder.shl(intp(1), lanes), intp(1))
    bits = builder.and_(builder.zext(builder.bitcast(mask, ir.IntType(LANES)), intp), valid_bits)
    end = builder.load(cursor)
    for array_type, array, vector in lists:
        for offset, piece in _compress_pieces(context, builder, vector, bits):
            store_vector(context, builder, array_type, array, builder.add(end, offset), piece)
    builder.store(builder.add(end, builder.ctpop(bits)), cursor)


def _compress_pieces(context: Any, builder: Any, vector: Any, bits: Any) -> list[tuple[Any, Any]]:
    """Return (offset, vector) pairs which, stored in order, make the lanes of `bits` contiguous."""
    size = vector.type.element.width
    if has_feature(context, "avx512f"):
        width, pack = 512 // size, _compress_avx512
    elif has_feature(context, "avx2"):
        width, pack = 256 // size, _compress_avx2
    else:
        width, pack = 1, None
    pieces, offset = [], bits.type(0)
    for lane in range(0, LANES, width):
        piece = shuffle(builder, vector, vector, range(lane, lane + width))
        piece_bits = builder.and_(builder.lshr(bits, bits.type(lane)), bits.type(2**width - 1))
        pieces.append((offset, pack(builder, piece, piece_bits) if pack else piece))
        offset = builder.add(offset, builder.ctpop(piece_bits) if pack else piece_bits)
    return pieces


def _compress_avx512(builder: Any, vector: Any, bits: Any) -> Any:
    width, size = vector.type.count, vector.type.element.width
    flags = builder.trunc(bits, ir.IntType(width))
    predicate = builder.bitcast(flags, ir.VectorType(cgutils.bool_t, width))
    name = f"llvm.x86.avx512.mask.compress.v{width}i{size}"
    return call_llvm(builder, name, vector.type, [vector, vector, predicate])


def _compress_avx2(builder: Any, vector: Any, bits: Any) -> Any:
    """Permute eight words with AVX2, by indices from a lookup table over `bits`."""
    width, words = vector.type.count, ir.VectorType(cgutils.int32_t, 8)
    name, row = f"compaction_orders_{width}", ir.VectorType(cgutils.int8_t, 8)
    if name not in builder.module.globals:
        orders = [
            row(sorted(range(8), key=lambda word: -(mask >> word * width // 8 & 1)))
            for mask in range(2**width)
        ]
        cgutils.global_constant(builder.module, name, ir.Constant.literal_array(orders))
    order = builder.load(builder.gep(builder.module.globals[name], [bits.type(0), bits]))
    arguments = [builder.bitcast(vector, words), builder.zext(order, words)]
    return builder.bitcast(call_llvm(builder, "llvm.x86.avx2.permd", words, arguments), vector.type)
