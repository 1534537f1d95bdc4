"""Machine operations that Numba does not expose. Indices count elements of a contiguous array.

Functions that take an LLVM `builder` or a `context` generate code, and are called by intrinsics.
Kernels call the intrinsics, which check no bounds. An intrinsic compiles in a tenth of the time of
a helper, so small and frequently used loops are intrinsics too.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpu_prep.core.internals import get_private_api

cgutils = get_private_api("llvm helpers")

LANES = 16
LINE_BYTES = 64
MAX_STACK_BYTES = 2**14
MIN_STREAMED_BYTES = 32  # smaller non-temporal stores would mostly write partial cache lines


def _get_target(context: Any) -> tuple[str, str, str]:
    """The LLVM target triple, the CPU name, and its features."""
    return get_private_api("processor")(context.codegen())


def has_feature(context: Any, feature: str) -> bool:
    """Whether the target processor has this LLVM feature."""
    return f"+{feature}" in _get_target(context)[2].split(",")


def has_half_conversion(context: Any) -> bool:
    """Whether the target converts float16 in hardware. Numba does not link LLVM's fallback."""
    on_arm = _get_target(context)[0].startswith(("aarch64", "arm64"))
    return on_arm or has_feature(context, "f16c")


def call_llvm(builder: Any, name: str, result: Any, arguments: list[Any], **options: Any) -> Any:
    """Call the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments, **options)


def get_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """A byte pointer to `array[index]`."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), cgutils.voidptr_t)


def load_vector(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, lanes: int
) -> Any:
    """Load `array[index:index + lanes]`, at any alignment."""
    vector = ir.VectorType(context.get_data_type(array_type.dtype), lanes)
    pointer = get_element_pointer(context, builder, array_type, array, index)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def store_vector(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, vector: Any
) -> None:
    """Store `vector` at `array[index:]`, at any alignment."""
    pointer = get_element_pointer(context, builder, array_type, array, index)
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


@contextlib.contextmanager
def build_loop(
    builder: Any, start: Any, stop: Any, step: int, unroll: bool = True
) -> Iterator[Any]:
    """Generate `for index in range(start, stop, step)`."""
    with cgutils.for_range_slice(builder, start, stop, cgutils.intp_t(step)) as (index, _):
        if not unroll:
            _disable_unrolling(builder)
        yield index


def match_vector_type(value: Any, element: Any) -> Any:
    """The type `element`, or a vector of it if `value` is a vector."""
    vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if vector else element


def get_row_offsets(builder: Any, start: Any, step: Any) -> list[Any]:
    """The start index of each of LANES rows that are `step` elements apart."""
    return [builder.add(start, builder.mul(step, step.type(row))) for row in range(LANES)]


def shuffle(builder: Any, first: Any, second: Any, indices: Sequence[int]) -> Any:
    """Select lanes by index from the concatenation of two vectors."""
    mask = ir.Constant(ir.VectorType(cgutils.int32_t, len(indices)), list(indices))
    return builder.shuffle_vector(first, second, mask)


def splat(builder: Any, value: Any, width: int) -> Any:
    """Broadcast a scalar to `width` lanes."""
    first = builder.insert_element(
        ir.VectorType(value.type, width)(None), value, cgutils.int32_t(0)
    )
    return shuffle(builder, first, first, [0] * width)


def interleave(builder: Any, first: Any, second: Any, upper: bool) -> Any:
    """Alternate the lanes of the lower or upper halves of two vectors."""
    lanes = first.type.count
    indices = [(lane + upper * lanes) // 2 + lane % 2 * lanes for lane in range(lanes)]
    return shuffle(builder, first, second, indices)


@intrinsic(prefer_literal=True)
def allocate_local_array(typing_context: Any, count: Any, dtype: Any) -> Any:
    """`np.empty` for a constant `count`, on the stack if small, so that nothing aliases it."""
    element = dtype.dtype

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if count.literal_value * element.bitwidth > 8 * MAX_STACK_BYTES:
            heap_signature = signature.return_type(types.intp, dtype)
            return context.compile_internal(
                builder, lambda n, t: np.empty(n, t), heap_signature, arguments
            )
        element_type = context.get_data_type(element)
        memory = cgutils.alloca_once(builder, ir.ArrayType(element_type, count.literal_value))
        memory.align = LINE_BYTES
        array = context.make_array(signature.return_type)(context, builder)
        size, length = map(
            cgutils.intp_t, (context.get_abi_sizeof(element_type), count.literal_value)
        )
        data = builder.bitcast(memory, element_type.as_pointer())
        context.populate_array(
            array, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return types.Array(element, 1, "C")(count, dtype), generate


@intrinsic
def borrow(typing_context: Any, array: Any) -> Any:
    """An argument without its reference count, whose atomic updates would drain the store queue."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        view.meminfo = view.meminfo.type(None)
        return view._getvalue()

    return array(array), generate


def _disable_unrolling(builder: Any) -> None:
    call_llvm(builder, "llvm.sideeffect", ir.VoidType(), [], attrs=["convergent"])


@intrinsic
def do_not_unroll(typing_context: Any) -> Any:
    """Disable unrolling of a short loop, whose remainder branch would be unpredictable."""
    return types.void(), lambda context, builder, *_: _disable_unrolling(builder)


def emit_prefetch(builder: Any, pointer: Any, locality: int = 3) -> None:
    hints = map(cgutils.int32_t, (0, locality, 1))  # read access, data cache
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, *hints])


def _make_prefetch_intrinsics(locality: int) -> tuple[Any, Any]:
    @intrinsic
    def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            emit_prefetch(
                builder, get_element_pointer(context, builder, array, *arguments), locality
            )

        return types.void(array, types.intp), generate

    @intrinsic
    def prefetch_row(typing_context: Any, array: Any, row: Any, length: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            start, line = builder.mul(*arguments[1:]), 8 * LINE_BYTES // array.dtype.bitwidth
            stop = builder.add(arguments[2], start.type(line - 1))
            with build_loop(builder, start.type(0), stop, line, unroll=False) as offset:
                pointer = get_element_pointer(
                    context, builder, array, arguments[0], builder.add(start, offset)
                )
                emit_prefetch(builder, pointer, locality)

        return types.void(array, types.intp, types.intp), generate

    return prefetch, prefetch_row


# Prefetch into the L1 cache `array[index]`, or every cache line of a row of `length` elements.
# The index and the row may be out of bounds.
prefetch, prefetch_row = _make_prefetch_intrinsics(3)
prefetch_far, prefetch_far_row = _make_prefetch_intrinsics(2)  # into the L2 cache only


@intrinsic
def copy_items(
    typing_context: Any, target: Any, to: Any, source: Any, start: Any, count: Any
) -> Any:
    """`target[to:to + count] = source[start:start + count]`, bit for bit.

    A constant count becomes a few wide moves.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target_pointer = get_element_pointer(context, builder, target, *arguments[0:2])
        source_pointer = get_element_pointer(context, builder, source, *arguments[2:4])
        width = target.dtype.bitwidth // 8
        cgutils.raw_memcpy(builder, target_pointer, source_pointer, arguments[4], width)

    return types.void(target, types.intp, source, types.intp, types.intp), generate


def _make_binary_intrinsic(operation: str) -> Any:
    @intrinsic(prefer_literal=True)
    def combine(
        typing_context: Any, target: Any, to: Any, left: Any, i: Any, right: Any, j: Any, count: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            lanes = count.literal_value
            first = load_vector(context, builder, left, arguments[2], arguments[3], lanes)
            second = load_vector(context, builder, right, arguments[4], arguments[5], lanes)
            result = getattr(builder, operation)(first, second)
            store_vector(context, builder, target, arguments[0], arguments[1], result)

        index = types.intp
        return types.void(target, index, left, index, right, index, count), generate

    return combine


# `target[to:] = left[i:] + right[j:]`, or minus, for a constant `count` of floats.
add_items, subtract_items = _make_binary_intrinsic("fadd"), _make_binary_intrinsic("fsub")


@intrinsic(prefer_literal=True)
def divide_items(typing_context: Any, target: Any, start: Any, divisor: Any, count: Any) -> Any:
    """`target[start:] /= divisor`, for a constant `count` of float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, index = arguments[:2]
        values = load_vector(context, builder, target, array, index, count.literal_value)
        result = builder.fdiv(values, splat(builder, arguments[2], count.literal_value))
        store_vector(context, builder, target, array, index, result)

    return types.void(target, types.intp, types.float32, count), generate


@intrinsic
def fill_bytes(typing_context: Any, target: Any, start: Any, count: Any, byte: Any) -> Any:
    """Set every byte of `target[start:start + count]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = get_element_pointer(context, builder, target, *arguments[0:2])
        size = builder.mul(arguments[2], cgutils.intp_t(target.dtype.bitwidth // 8))
        cgutils.memset(builder, pointer, size, arguments[3])

    return types.void(target, types.intp, types.intp, types.int8), generate


@intrinsic(prefer_literal=True)
def copy_column(
    typing_context: Any, target: Any, to: Any, source: Any, start: Any, columns: Any, column: Any
) -> Any:
    """Copy one column of LANES float32 rows from `source[start:]` to `target[to:]`.

    `columns` and `column` are constants. Otherwise LLVM would use gather instructions, which
    take several times as long as these loads and shuffles.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        width = columns.literal_value
        rows = load_vector(context, builder, source, arguments[2], arguments[3], LANES * width)
        indices = [row * width + column.literal_value for row in range(LANES)]
        selected = shuffle(builder, rows, rows, indices)
        store_vector(context, builder, target, arguments[0], arguments[1], selected)

    return types.void(target, types.intp, source, types.intp, columns, column), generate


def _copy_nontemporal(builder: Any, pointers: Iterable[Any], size: int) -> None:
    target_pointer, source_pointer = pointers
    pointer_type = ir.VectorType(cgutils.int32_t, size // 4).as_pointer()
    value = builder.load(builder.bitcast(source_pointer, pointer_type), align=1)
    store = builder.store(value, builder.bitcast(target_pointer, pointer_type), align=size)
    store.set_metadata("nontemporal", builder.module.add_metadata([cgutils.int32_t(1)]))


def can_stream_rows(target: np.ndarray, count: int) -> bool:
    """Whether rows of `count` elements are aligned well enough for `stream_row`."""
    store_bytes = math.gcd(count * target.itemsize, LINE_BYTES)
    return store_bytes >= MIN_STREAMED_BYTES and target.ctypes.data % store_bytes == 0


@intrinsic(prefer_literal=True)
def stream_row(typing_context: Any, target: Any, to: Any, source: Any, count: Any) -> Any:
    """`stream_items` for a constant `count`, only where `can_stream_rows`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target_pointer = get_element_pointer(context, builder, target, *arguments[0:2])
        source_pointer = get_element_pointer(
            context, builder, source, arguments[2], cgutils.intp_t(0)
        )
        size = count.literal_value * target.dtype.bitwidth // 8
        store_bytes = math.gcd(size, LINE_BYTES)
        for offset in range(0, size if store_bytes >= MIN_STREAMED_BYTES else 0, store_bytes):
            pointers = (
                builder.gep(p, [cgutils.intp_t(offset)]) for p in (target_pointer, source_pointer)
            )
            _copy_nontemporal(builder, pointers, store_bytes)

    return types.void(target, types.intp, source, count), generate


@intrinsic
def stream_items(typing_context: Any, target: Any, to: Any, source: Any, count: Any) -> Any:
    """`target[to:to + count] = source[:count]`, with non-temporal stores for whole cache lines.

    An ordinary store first reads its line from memory. Call `finish_streaming` before returning.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        intp = cgutils.intp_t
        target_pointer = get_element_pointer(context, builder, target, *arguments[0:2])
        source_pointer = get_element_pointer(context, builder, source, arguments[2], intp(0))
        size = builder.mul(arguments[3], intp(target.dtype.bitwidth // 8))
        head = builder.and_(
            builder.neg(builder.ptrtoint(target_pointer, intp)), intp(LINE_BYTES - 1)
        )
        head = builder.select(builder.icmp_signed("<", head, size), head, size)
        tail = builder.add(head, builder.and_(builder.sub(size, head), intp(-LINE_BYTES)))

        def offset_pointers(offset: Any) -> list[Any]:
            return [builder.gep(pointer, [offset]) for pointer in (target_pointer, source_pointer)]

        cgutils.raw_memcpy(builder, target_pointer, source_pointer, head, 1)
        with build_loop(builder, head, tail, LINE_BYTES) as offset:
            _copy_nontemporal(builder, offset_pointers(offset), LINE_BYTES)
        cgutils.raw_memcpy(builder, *offset_pointers(tail), builder.sub(size, tail), 1)

    return types.void(target, types.intp, source, types.intp), generate


@intrinsic
def fill_line(typing_context: Any, span: Any, line: Any) -> Any:
    """`span` is an aligned address, a number of cache lines and a byte. Fill `line`, if in it.

    The store is non-temporal. Call `finish_streaming` before returning.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start, line_count, byte = cgutils.unpack_tuple(builder, arguments[0])
        value = splat(builder, builder.trunc(byte, cgutils.int8_t), LINE_BYTES)
        value = builder.bitcast(value, ir.VectorType(cgutils.int32_t, LINE_BYTES // 4))
        with builder.if_then(builder.icmp_signed("<", arguments[1], line_count)):
            target = builder.add(start, builder.mul(arguments[1], start.type(LINE_BYTES)))
            pointer = builder.inttoptr(target, value.type.as_pointer())
            store = builder.store(value, pointer, align=LINE_BYTES)
            store.set_metadata("nontemporal", builder.module.add_metadata([cgutils.int32_t(1)]))

    return types.void(types.UniTuple(types.int64, 3), types.intp), generate


@intrinsic
def finish_streaming(typing_context: Any) -> Any:
    """A store fence, which makes non-temporal stores visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if _get_target(context)[0].startswith("x86_64"):
            call_llvm(builder, "llvm.x86.sse.sfence", ir.VoidType(), [])
        else:
            builder.fence("seq_cst")

    return types.void(), generate
