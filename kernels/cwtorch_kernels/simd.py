"""Explicit SIMD for Numba kernels: vectors of `LANES` numbers, or of as many as a buffer asks for.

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

from cwtorch_kernels import internals

TRIPLE, _FEATURES = internals.target()
FEATURES = frozenset(_FEATURES.split(","))
"""Of the processor that Numba compiles for, such as "+avx2"."""
LANES = 8
WIDE = 16 if {"+avx512f", "+avx512bw"} <= FEATURES else LANES
"""The lanes in which float32 streams fastest."""
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int = LANES) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes))


def repeat(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, lanes)(None))


def shuffled(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    """The `picks` among the lanes of `first`, followed by those of `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(picks))(picks))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an overloaded LLVM intrinsic; LLVM completes the name from the types, which we make unique."""
    kinds = [argument.type for argument in arguments]
    suffix = "".join(filter(str.isalnum, f"{result}{kinds[0]}"))
    declared = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, kinds), f"llvm.{name}.{suffix}")
    return builder.call(declared, arguments)


def _widened(context: Any, builder: Any, kinds: Any, values: Any, target: Vector) -> list[Any]:
    return [
        value
        if isinstance(kind, Vector)
        else repeat(builder, context.cast(builder, value, kind, target.dtype), target.lanes)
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


def _operator(function: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    def result(left, right):  # type: ignore[no-untyped-def]  # Numba compares this signature with the operator's
        vector = _common(left, right)
        return Vector(types.boolean, vector.lanes) if vector is not None and compares else vector

    type_callable(function)(lambda context: result)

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
_operator(operator.or_, lambda builder, a, b: builder.or_(a, b))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _operator(getattr(operator, _name), _comparison(_symbol), compares=True)  # all false on NaN, even !=


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, *values: call(builder, name, values[0].type, *values)


def _width(value: Any) -> int:
    element = value.type.element
    return int(element.width) if _is_integer(value) else 64 if isinstance(element, ir.DoubleType) else 32


def _on_bits(name: str) -> Callable[..., Any]:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        bits = ir.VectorType(ir.IntType(_width(a)), a.type.count)
        return builder.bitcast(call(builder, name, bits, builder.bitcast(a, bits), builder.bitcast(b, bits)), a.type)

    return emit


def _pick(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(_comparison(symbol)(builder, a, b), a, b)


def _folded(combine: Callable[..., Any]) -> Callable[..., Any]:
    """Reduce the lanes as a tree, in a fixed order."""

    def emit(builder: Any, value: Any) -> Any:
        lanes = half = value.type.count
        while half := half // 2:
            value = combine(builder, value, shuffled(builder, value, value, [lane ^ half for lane in range(lanes)]))
        return builder.extract_element(value, _I32(0))

    return emit


def _unary(emit: Callable[..., Any], result: Callable[[Any], Any] = lambda kind: kind) -> Any:
    return intrinsic(lambda context, a: _lanewise(emit, a, result=result(a)))


def _binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda context, a, b: _lanewise(emit, a, b))


def _mask_bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), _I64)


absolute, floor, sqrt = (_unary(_llvm(name)) for name in ("fabs", "floor", "sqrt"))
fma = intrinsic(lambda context, a, b, c: _lanewise(_llvm("fmuladd"), a, b, c))
to_int = _unary(
    lambda builder, a: builder.fptosi(a, ir.VectorType(_I32, a.type.count)),
    lambda kind: Vector(types.int32, kind.lanes),
)

# `minimum` and `maximum` give their second argument if either is NaN. `better` and `worse` order floats by
# their bits: magnitudes as usual, then infinity, then NaN, then everything negative.
minimum, maximum, better, worse = map(_binary, (_pick("<"), _pick(">"), _on_bits("umin"), _on_bits("umax")))
total, least, greatest, worst = (
    _unary(_folded(combine), lambda kind: kind.dtype)
    for combine in (_arithmetic("add", "fadd"), _pick("<"), _pick(">"), _on_bits("umax"))
)


def _folded_each(combine: Callable[..., Any]) -> Any:
    """Reduce each of a tuple of LANES vectors, as a tree, into one lane of the result. They share their shuffles."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors, size = cgutils.unpack_tuple(builder, values[0]), signature.args[0].dtype.lanes
        while size := size // 2:
            lanes = vectors[0].type.count * min(len(vectors), 2)
            halves = [[lane for lane in range(lanes) if lane & size == side] for side in (0, size)]
            vectors = [
                combine(builder, *(shuffled(builder, first, second, picks) for picks in halves))
                for first, second in zip(vectors[::2], vectors[1::2] or vectors, strict=True)
            ]
        return vectors[0]

    return intrinsic(lambda context, vectors: (Vector(vectors.dtype.dtype)(vectors), generate))


total_of_each, worst_of_each = _folded_each(_arithmetic("add", "fadd")), _folded_each(_on_bits("umax"))

# A mask as an integer with lane k in bit k; how many lanes are set; the lowest set bit of an integer.
bits = _unary(_mask_bits, lambda _: types.int64)
count = _unary(lambda builder, mask: builder.ctpop(_mask_bits(builder, mask)), lambda _: types.int64)


@intrinsic
def lowest(context: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, values: builder.cttz(values[0], cgutils.false_bit)


@intrinsic
def ones(context: Any, word: Any) -> Any:
    """How many bits of an integer are set."""
    return types.int64(types.int64), lambda _, builder, __, values: builder.ctpop(values[0])


@intrinsic
def where(context: Any, mask: Any, a: Any, b: Any) -> Any:
    vector = _common(a, b)
    if vector is None:
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[0], *_widened(context, builder, signature.args[1:], values[1:], vector))

    return vector(mask, a, b), generate


def _counting(value: Any, lanes: int, step: int, *kinds: Any) -> Any:
    """Signature and code of the vector that counts on by `step` from the last argument, whose type is `value`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = repeat(builder, values[-1], lanes)
        return _arithmetic("add", "fadd")(builder, first, first.type(list(range(lanes)))) if step else first

    return Vector(types.unliteral(value), lanes)(*kinds, value), generate


# The vector that repeats a value; and start, start + 1, ... in the type of `start`. With `_like`, they have the lanes
# of a buffer or of another vector.
splat = intrinsic(lambda context, value: _counting(value, LANES, 0))
ramp = intrinsic(lambda context, start: _counting(start, LANES, 1))
splat_like = intrinsic(lambda context, like, value: _counting(value, like.lanes, 0, like))
ramp_like = intrinsic(lambda context, like, start: _counting(start, like.lanes, 1, like))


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
