"""Tensors' memory inside Numba kernels: any dtype, read as vectors of the kernel's working type.

A tensor goes in as a `view`, a tuple of integers, which costs far less per call than a NumPy array. Its dtype
goes in as a `spec`, a constant of the kernel. The caller keeps the tensor alive while the kernel runs.
"""

import operator
from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from torch import Tensor

from cwtorch_kernels.dispatch import strides
from cwtorch_kernels.simd import LANES, Vector, call, repeat

View = tuple[int, ...]
_I8, _I16, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_NUMPY = {getattr(torch, name): np.dtype(name) for name in ("bool", "int64", "float16", "float32", "float64")}
_NUMPY[torch.bfloat16] = np.dtype("int16")
_REALS = {"float32": _F32, "float64": ir.DoubleType()}


def view(tensor: Tensor | None, dims: int = 1) -> View:
    """(address, elements that may be read, *strides). None has address 0."""
    if tensor is None:
        return (0,) * (2 + dims)
    size = tensor.untyped_storage().nbytes() // tensor.element_size() - int(tensor.storage_offset())
    return (tensor.data_ptr(), size, *strides(tensor))


def empty(shape: Any, dtype: torch.dtype) -> Tensor:
    """Uninitialised memory from NumPy. It is quicker to get than torch's when small, and in huge pages when large."""
    tensor = torch.from_numpy(np.empty(shape, _NUMPY[dtype]))
    return tensor.view(dtype) if dtype == torch.bfloat16 else tensor


def spec(stored: torch.dtype, working: torch.dtype | None = None, step: int = 1) -> str:
    """Memory holds `stored`, the kernel sees `working`, and a vector's lanes lie `step` elements apart."""
    return f"{stored}:{working or stored}:{step}".replace("torch.", "").replace("bool", "uint8")


class Buffer(types.Type):  # type: ignore[misc]
    def __init__(self, text: str) -> None:
        self.stored, working, step = text.split(":")
        self.dtype, self.step = getattr(types, working), int(step)
        self.element = _REALS.get(self.stored) or ir.IntType(8 * getattr(torch, self.stored).itemsize)
        super().__init__(f"Buffer({text})")


@register_model(Buffer)
class _BufferModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Buffer) -> None:
        super().__init__(manager, kind, ir.LiteralStructType([kind.element.as_pointer(), _I64]))


def _shaped(element: Any, like: Any) -> Any:
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def _constant(value: float, element: Any, like: Any) -> Any:
    kind = _shaped(element, like)
    return kind(value if kind is element else [value] * kind.count)


def _converts_half(context: Any) -> bool:
    """Whether the processor converts float16. Otherwise LLVM calls a function that Numba lacks, and aborts."""
    triple, _, features = context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or {"+avx", "+f16c"} <= set(features.split(","))


def _from_half(context: Any, builder: Any, value: Any) -> Any:
    """float32 from the bits of a float16."""
    real, word = _shaped(_F32, value), _shaped(_I32, value)
    if _converts_half(context):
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


def _to_half(context: Any, builder: Any, value: Any) -> Any:
    """The bits of the float16 nearest to a float32."""
    short, word = _shaped(_I16, value), _shaped(_I32, value)
    if _converts_half(context):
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


def _decoded(context: Any, builder: Any, kind: Buffer, value: Any) -> Any:
    target = _shaped(context.get_value_type(kind.dtype), value)
    if kind.stored == "float16":
        value = _from_half(context, builder, value)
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


def _encoded(context: Any, builder: Any, kind: Buffer, value: Any) -> Any:
    target = _shaped(kind.element, value)
    if kind.stored in ("float16", "bfloat16"):
        value = builder.fptrunc(value, _shaped(_F32, value))
        if kind.stored == "float16":
            return _to_half(context, builder, value)
        return builder.trunc(_rounded(builder, builder.bitcast(value, _shaped(_I32, value)), 16), target)
    if "float" in kind.stored:
        return builder.fptrunc(value, target)
    return builder.zext(value, target) if kind.stored == "uint8" else value


def _address(builder: Any, memory: Any, index: Any, lanes: int = 0) -> Any:
    # Tuned for the host, LLVM unrolls loops over pixels, and their set-up then outweighs a short row's work.
    # llvmlite has no call for this attribute, but keeps attributes in a plain set.
    set.add(builder.function.attributes, '"tune-cpu"="generic"')
    pointer = builder.gep(builder.extract_value(memory, 0), [index])
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, lanes).as_pointer()) if lanes else pointer


def _every(builder: Any, value: Any, first: int, step: int) -> Any:
    picks = ir.VectorType(_I32, LANES)([first + step * lane for lane in range(LANES)])
    return builder.shuffle_vector(value, value, picks)


def _within(builder: Any, start: Any, lanes: int, stop: Any) -> Any:
    """Which of start, start + 1, ... lie in [0, stop)."""
    indices = builder.add(repeat(builder, start, lanes), ir.VectorType(_I64, lanes)(list(range(lanes))))
    return builder.icmp_unsigned("<", indices, repeat(builder, stop, lanes))


@intrinsic(prefer_literal=True)
def buffer(context: Any, view: Any, spec: Any) -> Any:
    """The memory of a `view`. Index it for one element."""
    if not isinstance(spec, types.StringLiteral):
        return None
    kind = Buffer(spec.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, size = (builder.extract_value(values[0], k) for k in (0, 1))
        return cgutils.make_anonymous_struct(builder, [builder.inttoptr(address, kind.element.as_pointer()), size])

    return kind(view, spec), generate


@intrinsic
def array_at(context: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """`numba.carray` for a kernel that allocates nothing: the array of a tuple `shape` at `address`."""
    kind = types.Array(dtype.instance_type, len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, sizes = context.make_array(kind)(context, builder), cgutils.unpack_tuple(builder, values[1])
        steps = [_I64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
        for size in reversed(sizes[1:]):
            steps.insert(0, builder.mul(steps[0], size))
        data = builder.inttoptr(values[0], array.data.type)
        context.populate_array(array, data=data, shape=sizes, strides=steps, itemsize=steps[-1], meminfo=None)
        return array._getvalue()

    return kind(types.int64, types.UniTuple(types.int64, len(shape)), dtype), generate


@type_callable(operator.getitem)
def _type_get(context: Any) -> Any:
    return lambda memory, index: memory.dtype if isinstance(memory, Buffer) else None


@lower_builtin(operator.getitem, Buffer, types.Integer)
def _get(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    return _decoded(context, builder, signature.args[0], builder.load(_address(builder, values[0], index)))


@type_callable(operator.setitem)
def _type_set(context: Any) -> Any:
    return lambda memory, index, value: types.none if isinstance(memory, Buffer) else None


@lower_builtin(operator.setitem, Buffer, types.Integer, types.Any)
def _set(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind = signature.args[0]
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    value = context.cast(builder, values[2], signature.args[2], getattr(types, kind.stored))
    builder.store(value, _address(builder, values[0], index))
    return context.get_dummy_value()


@intrinsic
def length(context: Any, memory: Any) -> Any:
    return types.int64(memory), lambda _, builder, __, values: builder.extract_value(values[0], 1)


@intrinsic
def load(context: Any, memory: Any, index: Any) -> Any:
    """The vector at `index`, unchecked: all LANES steps from there must lie in the buffer."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = builder.load(_address(builder, values[0], values[1], LANES * memory.step), align=1)
        return _decoded(context, builder, memory, _every(builder, value, 0, memory.step))

    return Vector(memory.dtype)(memory, types.int64), generate


@intrinsic
def fetch(context: Any, memory: Any, index: Any) -> Any:
    """The vector at `index`, which may be anywhere: lanes outside the buffer are 0."""
    span = LANES * memory.step

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size, pointer = builder.extract_value(values[0], 1), _address(builder, values[0], values[1], span)
        room = call(builder, "usub.sat", _I64, size, _I64(span - 1))
        with builder.if_else(builder.icmp_unsigned("<", values[1], room), likely=True) as (inside, edge):
            with inside:
                whole = builder.load(pointer, align=1), builder.block
            with edge:
                wide, mask = pointer.type.pointee, _within(builder, values[1], span, size)
                part = call(builder, "masked.load", wide, pointer, _I32(1), mask, wide(None)), builder.block
        value = builder.phi(wide)
        value.add_incoming(*whole)
        value.add_incoming(*part)
        return _decoded(context, builder, memory, _every(builder, value, 0, memory.step))

    return Vector(memory.dtype)(memory, types.int64), generate


@intrinsic
def neighbours(context: Any, memory: Any, base: Any, offsets: Any) -> Any:
    """The vectors at `base + offsets` and one element further on, unchecked. A lane takes one load."""
    result = types.UniTuple(Vector(memory.dtype), 2)
    pair = ir.DoubleType() if memory.stored == "float32" else ir.IntType(16 * getattr(torch, memory.stored).itemsize)
    order = (0, 1, 4, 5, 2, 3, 6, 7)  # its own inverse; in this order no shuffle crosses a register's halves

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, words = _address(builder, values[0], values[1]), ir.VectorType(pair, LANES)(None)
        for slot, lane in enumerate(order):
            pointer = builder.gep(start, [builder.zext(builder.extract_element(values[2], _I32(lane)), _I64)])
            word = builder.load(builder.bitcast(pointer, pair.as_pointer()), align=1)
            words = builder.insert_element(words, word, _I32(slot))
        both = builder.bitcast(words, ir.VectorType(memory.element, 2 * LANES))
        picks = [ir.VectorType(_I32, LANES)([2 * slot + side for slot in order]) for side in (0, 1)]
        sides = [_decoded(context, builder, memory, builder.shuffle_vector(both, both, each)) for each in picks]
        return context.make_tuple(builder, result, sides)

    return result(memory, types.int64, offsets), generate


@intrinsic
def store(context: Any, memory: Any, index: Any, vector: Any, lanes: Any) -> Any:
    """Write the first `lanes` lanes of `vector`, or all of it if that is more."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer, value = _address(builder, values[0], values[1], LANES), _encoded(context, builder, memory, values[2])
        with builder.if_else(builder.icmp_signed(">=", values[3], _I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(value, pointer, align=1)
            with part:
                mask = _within(builder, _I64(0), LANES, values[3])
                call(builder, "masked.store", ir.VoidType(), value, pointer, _I32(1), mask)

    return types.void(memory, types.int64, vector, types.int64), generate


@intrinsic
def prefetch(context: Any, memory: Any, index: Any) -> Any:
    """Start to bring `index` into the cache. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.bitcast(_address(builder, *values), _I8.as_pointer())
        call(builder, "prefetch", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))

    return types.void(memory, types.int64), generate
