"""Branchless conversion of float32 scalars and vectors to each output type."""

from typing import Any

from llvmlite import ir
from numba import float32, int8, int32, types, uint16
from numba.extending import intrinsic

from gpu_prep.core.checks import DTYPES as DTYPES
from gpu_prep.core.specs import Conversion
from gpu_prep.cpu.simd.intrinsics import (
    LANES,
    build_loop,
    call_llvm,
    cgutils,
    has_half_conversion,
    load_vector,
    match_vector_type,
    splat,
    store_vector,
)

# Kernels write outputs as integers, so that NaN payloads are preserved.
STORAGE = {"float32": "uint32", "float16": "uint16", "bfloat16": "uint16", "int8": "int8"}
QUANTIZER = types.Tuple((types.float64, types.int64))
UNQUANTIZED = 1.0, 0
_MODE = types.UniTuple(types.int64, 3)
_ROUNDING_INTRINSICS = "rint", "trunc", "ceil", "floor"  # in the order of ROUNDINGS

Mode = tuple[int, int, int]


def get_mode(conversion: Conversion) -> Mode:
    """The compile-time part of a conversion, which lets LLVM eliminate the other modes."""
    return DTYPES.index(conversion.dtype), int(conversion.divide), conversion.rounding


def get_quantizer(conversion: Conversion) -> tuple[float, int]:
    """The run-time part of a conversion, as a kernel argument of type QUANTIZER."""
    return conversion.factor, conversion.zero_point


def _replace_nan(builder: Any, values: Any, result: Any, replacement: int) -> Any:
    nan = builder.fcmp_unordered("uno", values, values)
    return builder.select(nan, result.type(replacement), result)


def _encode_float32(builder: Any, values: Any) -> Any:
    bits = builder.bitcast(values, match_vector_type(values, cgutils.int32_t))
    return _replace_nan(builder, values, bits, 0x7FC00000)


def _add_rounding_bias(builder: Any, bits: Any, shift: int) -> Any:
    """Add the bias that makes a right shift by `shift` round to nearest even."""
    odd = builder.and_(builder.lshr(bits, bits.type(shift)), bits.type(1))
    return builder.add(builder.add(bits, bits.type(2 ** (shift - 1) - 1)), odd)


def _encode_bfloat16(builder: Any, values: Any) -> Any:
    word = match_vector_type(values, cgutils.int32_t)
    rounded = _add_rounding_bias(builder, builder.bitcast(values, word), 16)
    high = builder.lshr(_replace_nan(builder, values, rounded, 0x7FC00000), word(16))
    return builder.trunc(high, match_vector_type(values, ir.IntType(16)))


def _encode_float16(context: Any, builder: Any, values: Any) -> Any:
    word, short, single = (
        match_vector_type(values, cgutils.int32_t),
        match_vector_type(values, ir.IntType(16)),
        values.type,
    )
    if has_half_conversion(context):
        quiet = builder.bitcast(_encode_float32(builder, values), single)
        return builder.bitcast(
            builder.fptrunc(quiet, match_vector_type(values, ir.HalfType())), short
        )
    bits = builder.bitcast(values, word)
    magnitude = builder.and_(bits, word(0x7FFFFFFF))
    normal = builder.lshr(
        _add_rounding_bias(builder, builder.sub(magnitude, word(0x38000000)), 13), word(13)
    )
    normal = builder.select(builder.icmp_unsigned("<", normal, word(0x7C00)), normal, word(0x7C00))
    # float32's spacing at 0.5 is float16's subnormal spacing, so this addition does the rounding.
    biased = builder.fadd(builder.bitcast(magnitude, single), single(0.5))
    subnormal = builder.sub(builder.bitcast(biased, word), word(0x3F000000))
    rounded = builder.select(
        builder.icmp_unsigned("<", magnitude, word(0x38800000)), subnormal, normal
    )
    signed = builder.or_(rounded, builder.and_(builder.lshr(bits, word(16)), word(0x8000)))
    return builder.trunc(_replace_nan(builder, values, signed, 0x7E00), short)


def _encode_int8(builder: Any, values: Any, mode: Any, quantizer: Any) -> Any:
    """Scale, round, add the zero point and saturate. The codes are returned as int32."""
    single, scalar = values.type, ir.FloatType()
    _, divide, rounding = cgutils.unpack_tuple(builder, mode)
    factor, zero_point = cgutils.unpack_tuple(builder, quantizer)
    factor, zero_point = builder.fptrunc(factor, scalar), builder.sitofp(zero_point, scalar)
    suffix = "f32"
    if single != scalar:
        factor, zero_point = (splat(builder, x, single.count) for x in (factor, zero_point))
        suffix = f"v{single.count}f32"
    candidates = builder.fdiv(values, factor), builder.fmul(values, factor)
    rounded = scaled = builder.select(cgutils.is_true(builder, divide), *candidates)
    for index, name in enumerate(_ROUNDING_INTRINSICS):
        is_selected = builder.icmp_signed("==", rounding, rounding.type(index))
        candidate = call_llvm(builder, f"llvm.{name}.{suffix}", single, [scaled])
        rounded = builder.select(is_selected, candidate, rounded)
    code = builder.fadd(_replace_nan(builder, rounded, rounded, 0), zero_point)
    code = builder.select(builder.fcmp_ordered(">", code, single(-128)), code, single(-128))
    code = builder.select(builder.fcmp_ordered("<", code, single(127)), code, single(127))
    return builder.fptosi(code, match_vector_type(values, cgutils.int32_t))


@intrinsic
def to_bfloat16_bits(typing_context: Any, value: Any) -> Any:
    return uint16(float32), lambda _, builder, __, arguments: _encode_bfloat16(builder, *arguments)


@intrinsic
def to_float16_bits(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _encode_float16(context, builder, *arguments)

    return uint16(float32), generate


@intrinsic
def to_int8(typing_context: Any, value: Any, mode: Any, quantizer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _encode_int8(builder, *arguments)

    return int32(float32, _MODE, QUANTIZER), generate


@intrinsic
def convert(
    typing_context: Any, values: Any, codes: Any, count: Any, mode: Any, quantizer: Any
) -> Any:
    """Convert `values[:count]` into `codes`. `mode` must be a constant."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, target, stop, *settings = arguments

        def encode_vector(floats: Any) -> Any:
            if codes.dtype == int8:
                wide = _encode_int8(builder, floats, *settings)
                return builder.trunc(wide, match_vector_type(floats, cgutils.int8_t))
            if codes.dtype != uint16:
                return _encode_float32(builder, floats)
            dtype = builder.extract_value(settings[0], 0)
            is_float16 = builder.icmp_signed("==", dtype, dtype.type(DTYPES.index("float16")))
            candidates = (
                _encode_float16(context, builder, floats),
                _encode_bfloat16(builder, floats),
            )
            return builder.select(is_float16, *candidates)

        vector_end = builder.and_(stop, stop.type(-LANES))
        for span, lanes in (((stop.type(0), vector_end), LANES), ((vector_end, stop), 1)):
            with build_loop(builder, *span, lanes, unroll=lanes > 1) as index:
                floats = load_vector(context, builder, values, source, index, lanes)
                store_vector(context, builder, codes, target, index, encode_vector(floats))

    return types.void(values, codes, types.intp, _MODE, QUANTIZER), generate
