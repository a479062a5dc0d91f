"""Explicit SIMD for Numba kernels: vectors of `LANES` numbers.

Numba has no half-precision types, and its auto-vectoriser gives up on short rows, masks and NaN-preserving
reductions. These primitives emit portable LLVM vector code instead, with no fast-math flag. In every
operation a scalar stands for the vector that repeats it.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


Mask = Vector(types.boolean)


def repeat(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, lanes)(None))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an overloaded LLVM intrinsic; LLVM completes the name from the types, which we make unique."""
    kinds = [argument.type for argument in arguments]
    suffix = "".join(filter(str.isalnum, f"{result}{kinds[0]}"))
    declared = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, kinds), f"llvm.{name}.{suffix}")
    return builder.call(declared, arguments)


def _widened(context: Any, builder: Any, kinds: Any, values: Any, target: Vector) -> list[Any]:
    return [
        value if isinstance(kind, Vector) else repeat(builder, context.cast(builder, value, kind, target.dtype))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _common(*kinds: Any) -> Vector | None:
    vectors = {kind for kind in kinds if isinstance(kind, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def _lanewise(emit: Callable[..., Any], *kinds: Any, result: Any = None) -> Any:
    """Signature and code of `emit(builder, *vectors)`. The result has the vectors' type by default."""
    vector = _common(*kinds)
    if vector is None:
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_widened(context, builder, signature.args, values, vector))

    return (vector if result is None else result)(*kinds), generate


def _is_integer(value: Any) -> bool:
    return isinstance(value.type.element, ir.IntType)


def _operator(function: Any, emit: Callable[..., Any], result: Any = None) -> None:
    @type_callable(function)
    def _(context: Any) -> Any:
        return lambda left, right: _common(left, right) and (result or _common(left, right))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _lanewise(emit, *signature.args)[1](context, builder, signature, values)

    for scalar in (Vector, types.Number, types.Boolean):
        lower_builtin(function, Vector, scalar)(generate)
    lower_builtin(function, types.Number, Vector)(generate)


def _arithmetic(integer: str, real: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, integer if _is_integer(a) else real)(a, b)


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: (builder.icmp_signed if _is_integer(a) else builder.fcmp_ordered)(symbol, a, b)


for _name in ("add", "sub", "mul"):
    _operator(getattr(operator, _name), _arithmetic(_name, f"f{_name}"))
_operator(operator.truediv, _arithmetic("sdiv", "fdiv"))
_operator(operator.and_, lambda builder, a, b: builder.and_(a, b))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _operator(getattr(operator, _name), _comparison(_symbol), Mask)  # all false on NaN, even !=


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, *values: call(builder, name, values[0].type, *values)


def _width(value: Any) -> int:
    element = value.type.element
    return int(element.width) if _is_integer(value) else 64 if isinstance(element, ir.DoubleType) else 32


def _on_bits(name: str) -> Callable[..., Any]:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        bits = ir.VectorType(ir.IntType(_width(a)), LANES)
        return builder.bitcast(call(builder, name, bits, builder.bitcast(a, bits), builder.bitcast(b, bits)), a.type)

    return emit


def _pick(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(_comparison(symbol)(builder, a, b), a, b)


def _folded(combine: Callable[..., Any]) -> Callable[..., Any]:
    """Reduce the lanes as a tree, in a fixed order."""

    def emit(builder: Any, value: Any) -> Any:
        for half in (4, 2, 1):
            partners = ir.VectorType(_I32, LANES)([lane ^ half for lane in range(LANES)])
            value = combine(builder, value, builder.shuffle_vector(value, value, partners))
        return builder.extract_element(value, _I32(0))

    return emit


def _unary(emit: Callable[..., Any], result: Callable[[Any], Any] = lambda kind: kind) -> Any:
    return intrinsic(lambda context, a: _lanewise(emit, a, result=result(a)))


def _binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda context, a, b: _lanewise(emit, a, b))


def _mask_bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), _I64)


absolute, floor, sqrt = (_unary(_llvm(name)) for name in ("fabs", "floor", "sqrt"))
fma = intrinsic(lambda context, a, b, c: _lanewise(_llvm("fmuladd"), a, b, c))
to_int = _unary(lambda builder, a: builder.fptosi(a, ir.VectorType(_I32, LANES)), lambda _: Vector(types.int32))

# `minimum` and `maximum` give their second argument if either is NaN. `better` and `worse` order floats by
# their bits: magnitudes as usual, then infinity, then NaN, then everything negative.
minimum, maximum, better, worse = map(_binary, (_pick("<"), _pick(">"), _on_bits("umin"), _on_bits("umax")))
total, least, greatest, worst = (
    _unary(_folded(combine), lambda kind: kind.dtype)
    for combine in (_arithmetic("add", "fadd"), _pick("<"), _pick(">"), _on_bits("umax"))
)

# A mask as an integer with lane k in bit k; how many lanes are set; the lowest set bit of an integer.
bits = _unary(_mask_bits, lambda _: types.int64)
count = _unary(lambda builder, mask: builder.ctpop(_mask_bits(builder, mask)), lambda _: types.int64)


@intrinsic
def lowest(context: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, values: builder.cttz(values[0], cgutils.false_bit)


@intrinsic
def where(context: Any, mask: Any, a: Any, b: Any) -> Any:
    vector = _common(a, b)
    if vector is None:
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[0], *_widened(context, builder, signature.args[1:], values[1:], vector))

    return vector(mask, a, b), generate


@intrinsic
def splat(context: Any, value: Any) -> Any:
    """The vector that repeats `value`."""
    return Vector(types.unliteral(value))(value), lambda _, builder, __, values: repeat(builder, values[0])


@intrinsic
def ramp(context: Any, start: Any) -> Any:
    """start, start + 1, ..., in the type of `start`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = repeat(builder, values[0])
        return _arithmetic("add", "fadd")(builder, first, first.type(list(range(LANES))))

    return Vector(start)(start), generate


@intrinsic
def lane(context: Any, vector: Any, index: Any) -> Any:
    return vector.dtype(vector, types.int64), lambda _, builder, __, values: builder.extract_element(*values)


@intrinsic
def between(context: Any, low: Any, high: Any) -> Any:
    """The float halfway from `low` to `high` in bit patterns, rounded up. Both are non-negative."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = ir.IntType(low.bitwidth)
        both = builder.add(*(builder.bitcast(value, word) for value in values))
        return builder.bitcast(builder.lshr(builder.add(both, word(1)), word(1)), values[0].type)

    return low(low, low), generate
