"""LLVM code that converts between the dtype in a tensor's memory and the type that a Numba kernel works in."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from cwtorch_kernels.simd import FEATURES, TRIPLE

CONVERTS_HALF = TRIPLE.startswith(("aarch64", "arm64")) or {"+avx", "+f16c"} <= FEATURES
"""Whether the processor converts float16. Otherwise LLVM would call a function that Numba lacks, and abort."""
_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()


def _shaped(element: Any, like: Any) -> Any:
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def _constant(value: float, element: Any, like: Any) -> Any:
    kind = _shaped(element, like)
    return kind(value if kind is element else [value] * kind.count)


def _from_half(builder: Any, value: Any) -> Any:
    """float32 from the bits of a float16."""
    real, word = _shaped(_F32, value), _shaped(_I32, value)
    if CONVERTS_HALF:
        return builder.fpext(builder.bitcast(value, _shaped(ir.HalfType(), value)), real)
    number = partial(_constant, element=_I32, like=value)
    value = builder.zext(value, word)
    size, sign = builder.and_(value, number(0x7FFF)), builder.shl(builder.and_(value, number(0x8000)), number(16))
    bias = builder.select(builder.icmp_unsigned(">=", size, number(0x7C00)), number(224 << 23), number(112 << 23))
    normal = builder.add(builder.shl(size, number(13)), bias)
    tiny = builder.bitcast(builder.fmul(builder.sitofp(size, real), _constant(2.0**-24, _F32, value)), word)
    size = builder.select(builder.icmp_unsigned("<", size, number(0x400)), tiny, normal)
    return builder.bitcast(builder.or_(size, sign), real)


def _rounded(builder: Any, word: Any, places: int) -> Any:
    """`word` shifted right, to the nearest integer, with ties to even."""
    number = partial(_constant, element=_I32, like=word)
    odd = builder.and_(builder.lshr(word, number(places)), number(1))
    return builder.lshr(builder.add(word, builder.add(odd, number((1 << places - 1) - 1))), number(places))


def _to_half(builder: Any, value: Any) -> Any:
    """The bits of the float16 nearest to a float32."""
    short, word = _shaped(_I16, value), _shaped(_I32, value)
    if CONVERTS_HALF:
        return builder.bitcast(builder.fptrunc(value, _shaped(ir.HalfType(), value)), short)
    number = partial(_constant, element=_I32, like=value)
    sign = builder.and_(builder.lshr(builder.bitcast(value, word), number(16)), number(0x8000))
    size = builder.and_(builder.bitcast(value, word), number(0x7FFFFFFF))
    # Adding a half leaves a subnormal's digits, rounded, in the lowest bits.
    tiny = builder.bitcast(builder.fadd(builder.bitcast(size, value.type), _constant(0.5, _F32, value)), word)
    half = _rounded(builder, builder.sub(size, number(112 << 23)), 13)
    for symbol, limit, special in (
        ("<", 113 << 23, builder.sub(tiny, number(126 << 23))),
        (">=", 143 << 23, number(0x7C00)),  # infinity
        (">", 255 << 23, number(0x7E00)),  # NaN
    ):
        half = builder.select(builder.icmp_unsigned(symbol, size, number(limit)), special, half)
    return builder.trunc(builder.or_(half, sign), short)


def decoded(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """A scalar or vector, as it lies in a `Buffer` of this `kind`, in the buffer's working type."""
    target = _shaped(context.get_value_type(kind.dtype), value)
    if kind.stored == "float16":
        value = _from_half(builder, value)
    if kind.stored == "bfloat16":
        value = builder.shl(builder.zext(value, _shaped(_I32, value)), _constant(16, _I32, value))
        value = builder.bitcast(value, _shaped(_F32, value))
    if value.type == target:
        return value
    if "float" in kind.stored:
        return (builder.fptrunc if kind.stored == "float64" else builder.fpext)(value, target)
    unsigned = kind.stored.startswith("u")
    if isinstance(kind.dtype, types.Integer):
        return (builder.zext if unsigned else builder.sext)(value, target)
    return (builder.uitofp if unsigned else builder.sitofp)(value, target)


def encoded(builder: Any, kind: Any, value: Any) -> Any:
    """The reverse of `decoded`."""
    target = _shaped(kind.element, value)
    if kind.stored in ("float16", "bfloat16"):
        value = builder.fptrunc(value, _shaped(_F32, value))
        if kind.stored == "float16":
            return _to_half(builder, value)
        return builder.trunc(_rounded(builder, builder.bitcast(value, _shaped(_I32, value)), 16), target)
    if "float" in kind.stored:
        return builder.fptrunc(value, target)
    wider = getattr(value.type, "element", value.type).width > kind.element.width
    return (builder.trunc if wider else builder.zext)(value, target)
