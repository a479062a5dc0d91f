"""Tensors' memory inside Numba kernels: any dtype, read as vectors of the kernel's working type.

A tensor goes in as a `view`, a tuple of integers, which costs far less per call than a NumPy array. Its dtype
goes in as a `spec`, a constant of the kernel. The caller keeps the tensor alive while the kernel runs.
"""

import operator
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from torch import Tensor

from cwtorch_kernels.conversions import decoded, encoded
from cwtorch_kernels.dispatch import strides
from cwtorch_kernels.simd import LANES, Vector, call, repeat, shuffled

View = tuple[int, ...]
REGISTERS = 4
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_NUMPY = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int32", "int64", "float16", "float32", "float64")
}
_NUMPY[torch.bfloat16] = np.dtype("int16")
_REALS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}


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


def spec(stored: torch.dtype, working: torch.dtype | None = None, step: int = 1, lanes: int = LANES) -> str:
    """Memory holds `stored`, the kernel sees `working`, and a vector's `lanes` lie `step` elements apart."""
    return f"{stored}:{working or stored}:{step}:{lanes}".replace("torch.", "").replace("bool", "uint8")


class Buffer(types.Type):  # type: ignore[misc]
    def __init__(self, text: str) -> None:
        self.stored, working, step, *lanes = text.split(":")
        self.dtype, self.step, self.lanes = getattr(types, working), int(step), int(lanes[0]) if lanes else LANES
        self.vector = Vector(self.dtype, self.lanes)
        self.element = _REALS.get(self.stored) or ir.IntType(8 * getattr(torch, self.stored).itemsize)
        super().__init__(f"Buffer({self.stored}:{working}:{step}:{self.lanes})")


@register_model(Buffer)
class _BufferModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Buffer) -> None:
        super().__init__(manager, kind, ir.LiteralStructType([kind.element.as_pointer(), _I64]))


def _address(builder: Any, memory: Any, index: Any, lanes: int = 0) -> Any:
    # Tuned for the host, LLVM unrolls loops over pixels, and their set-up then outweighs a short row's work.
    # llvmlite has no call for this attribute, but keeps attributes in a plain set.
    set.add(builder.function.attributes, '"tune-cpu"="generic"')
    pointer = builder.gep(builder.extract_value(memory, 0), [index])
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, lanes).as_pointer()) if lanes else pointer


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
def registers(context: Any, like: Any) -> Any:
    """An uninitialised buffer of REGISTERS vectors, like another. Under constant indices, it lives in registers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        memory = cgutils.alloca_once(builder, ir.ArrayType(ir.VectorType(like.element, like.lanes), REGISTERS))
        first = builder.bitcast(memory, like.element.as_pointer())
        return cgutils.make_anonymous_struct(builder, [first, _I64(REGISTERS * like.lanes)])

    return like(like), generate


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
    return decoded(context, builder, signature.args[0], builder.load(_address(builder, values[0], index)))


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
    """The vector at `index`, unchecked: every lane must lie in the buffer. Nothing past the last lane is read."""
    lanes, places = memory.lanes, range(0, memory.lanes * memory.step, memory.step)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = None
        for part in range(memory.step):
            first = min(part * lanes, places[-1] + 1 - lanes)
            more = builder.load(_address(builder, values[0], builder.add(values[1], _I64(first)), lanes), align=1)
            picks = [lanes + at - first if at // lanes == part else lane for lane, at in enumerate(places)]
            value = shuffled(builder, more if value is None else value, more, picks)
        return decoded(context, builder, memory, value)

    return memory.vector(memory, types.int64), generate


@intrinsic
def fetch(context: Any, memory: Any, index: Any) -> Any:
    """The vector at `index`, which may be anywhere: lanes outside the buffer are 0."""
    span = memory.lanes * memory.step

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size, pointer = builder.extract_value(values[0], 1), _address(builder, values[0], values[1], span)
        room = call(builder, "usub.sat", _I64, size, _I64(span - 1))
        with builder.if_else(builder.icmp_unsigned("<", values[1], room), likely=True) as (inside, edge):
            with inside:
                full = builder.load(pointer, align=1), builder.block
            with edge:
                wide, mask = pointer.type.pointee, _within(builder, values[1], span, size)
                part = call(builder, "masked.load", wide, pointer, _I32(1), mask, wide(None)), builder.block
        value = builder.phi(wide)
        value.add_incoming(*full)
        value.add_incoming(*part)
        return decoded(context, builder, memory, shuffled(builder, value, value, list(range(0, span, memory.step))))

    return memory.vector(memory, types.int64), generate


@intrinsic
def load_block(context: Any, memory: Any) -> Any:
    """The buffer's first LANES vectors, as a tuple."""
    result = types.UniTuple(memory.vector, LANES)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = (_address(builder, values[0], _I64(k * memory.lanes), memory.lanes) for k in range(LANES))
        return context.make_tuple(builder, result, [builder.load(pointer, align=1) for pointer in pointers])

    return result(memory), generate


@intrinsic
def neighbours(context: Any, memory: Any, base: Any, offsets: Any) -> Any:
    """The vectors at `base + offsets` and one element further on, unchecked. A lane takes one load."""
    result = types.UniTuple(memory.vector, 2)
    pair = ir.DoubleType() if memory.stored == "float32" else ir.IntType(16 * getattr(torch, memory.stored).itemsize)
    half = memory.lanes // 2  # in this order, no shuffle crosses from one 128 bits of a register to another
    order = [4 * (slot % half // 2) + 2 * (slot // half) + slot % 2 for slot in range(memory.lanes)]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, words = _address(builder, values[0], values[1]), ir.VectorType(pair, memory.lanes)(None)
        for slot, lane in enumerate(order):
            pointer = builder.gep(start, [builder.zext(builder.extract_element(values[2], _I32(lane)), _I64)])
            word = builder.load(builder.bitcast(pointer, pair.as_pointer()), align=1)
            words = builder.insert_element(words, word, _I32(slot))
        both = builder.bitcast(words, ir.VectorType(memory.element, 2 * memory.lanes))
        picks = [[2 * order.index(lane) + side for lane in range(memory.lanes)] for side in (0, 1)]
        sides = [decoded(context, builder, memory, shuffled(builder, both, both, each)) for each in picks]
        return context.make_tuple(builder, result, sides)

    return result(memory, types.int64, offsets), generate


@intrinsic
def store(context: Any, memory: Any, index: Any, vector: Any, lanes: Any) -> Any:
    """Write the first `lanes` lanes of `vector`, or all of it if that is more."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer, value = _address(builder, values[0], values[1], vector.lanes), encoded(builder, memory, values[2])
        with builder.if_else(builder.icmp_signed(">=", values[3], _I64(vector.lanes)), likely=True) as (full, part):
            with full:
                builder.store(value, pointer, align=1)
            with part:
                mask = _within(builder, _I64(0), vector.lanes, values[3])
                call(builder, "masked.store", ir.VoidType(), value, pointer, _I32(1), mask)

    return types.void(memory, types.int64, vector, types.int64), generate


@intrinsic
def prefetch(context: Any, memory: Any, index: Any) -> Any:
    """Start to bring `index` into the cache. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.bitcast(_address(builder, *values), _I8.as_pointer())
        call(builder, "prefetch", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))

    return types.void(memory, types.int64), generate
