"""The native code that spreads a kernel over torch's threads. `jit.py` is its interface.

`enter` puts a job and the kernel's arguments on its stack, and hands `work` to `torch_parallel_for`. Each thread then
claims chunks of rows until none is left. No Python runs meanwhile, except that the main thread runs the handlers of
pending signals once a second. If one raises, every thread stops and `enter` raises too, so a kernel either finishes
or gives no result.
"""

import ctypes
import sys
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from cwtorch_kernels import internals

# The words of a job. Python gives those up to MAIN, the main thread's identifier; the others start at 0.
WORK, KERNEL, COUNT, CHUNK, THREADS, BYTES, MAIN = range(7)
CALL, ARGUMENTS, CLAIMED, DONE, SECOND, SIGNALLED, FAILED, ERROR, JOB_WORDS = range(7, 16)
SPINS = 1 << 16
"""How often the main thread looks whether the others are done, for about a millisecond, before it starts to sleep."""

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WINDOWS = sys.platform == "win32"
_NAP = 1 if _WINDOWS else 100  # milliseconds there, microseconds elsewhere
_WORD, _INT, _VOID = types.int64, types.int32, types.void
_CALL = ir.FunctionType(ir.VoidType(), [_I64] * 4)


def _c_function(library: Any, name: str, signature: Any) -> Any:
    """A C function that kernels call by name, since code that holds an address cannot be cached."""
    binding.add_symbol(f"cwtorch_{name}", ctypes.cast(library[name], ctypes.c_void_p).value)
    return types.ExternalFunction(f"cwtorch_{name}", signature)


_python, _libc = ctypes.pythonapi, ctypes.CDLL("ucrtbase" if _WINDOWS else None)
_torch = {"torch_parallel_for": internals.torch_parallel_for()}  # if it is None, `enter` is never compiled
_parallel_for = _c_function(_torch, "torch_parallel_for", _INT(*[_WORD] * 5))
_malloc, _free = _c_function(_libc, "malloc", _WORD(_WORD)), _c_function(_libc, "free", _VOID(_WORD))
_time = _c_function(_libc, "_time64" if _WINDOWS else "time", _WORD(_WORD))
_sleep = _c_function(_libc, "_sleep" if _WINDOWS else "usleep", _VOID(_INT))
_thread = _c_function(_python, "PyThread_get_thread_ident", types.ulong())
_get_local = _c_function(_python, "PyThread_tss_get", _WORD(_WORD))
_set_local = _c_function(_python, "PyThread_tss_set", _INT(_WORD, _WORD))
_take_gil = _c_function(_python, "PyGILState_Ensure", _INT())
_release_gil = _c_function(_python, "PyGILState_Release", _VOID(_INT))
_run_handlers = _c_function(_python, "PyErr_CheckSignals", _INT())

_key = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_tss_alloc", _python))()
_python["PyThread_tss_create"](ctypes.c_void_p(_key))
binding.add_symbol("cwtorch_job_key", _key)


@intrinsic
def _job_key(context: Any) -> Any:
    """The key of the thread-local variable that holds the address of a thread's job."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # Declared as a function, whose address may lie any distance from the code.
        return builder.ptrtoint(cgutils.get_or_insert_function(builder.module, _CALL, "cwtorch_job_key"), _I64)

    return _WORD(), generate


@intrinsic
def _words(context: Any, address: Any) -> Any:
    return types.CPointer(_WORD)(_WORD), lambda _, builder, __, values: builder.inttoptr(values[0], _I64.as_pointer())


@intrinsic
def _add(context: Any, job: Any, word: Any, amount: Any) -> Any:
    """Add to a word of the job atomically, and give its old value."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(values[0], [values[1]]), values[2], "seq_cst")

    return _WORD(job, _WORD, _WORD), generate


@intrinsic
def _call(context: Any, address: Any, start: Any, stop: Any, scratch: Any, job: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(builder.inttoptr(values[0], _CALL.as_pointer()), values[1:])

    return _VOID(*[_WORD] * 5), generate


@register_jitable(**internals.numba_options(no_cfunc_wrapper=True, _nrt=False))
def interrupted() -> bool:
    """Whether the launch is going to raise, as after Ctrl-C. The kernel should then return, whatever it has written.

    A kernel asks this in each loop that can run for a second within one row. It takes about ten nanoseconds.
    """
    address = _get_local(_job_key())
    if not address:
        return False
    job = _words(address)
    if _thread() == job[MAIN] and _time(0) != job[SECOND] and not job[SIGNALLED]:
        if job[SECOND]:
            state = _take_gil()
            job[SIGNALLED] = _run_handlers()  # a handler's exception stays set on this thread
            _release_gil(state)
        job[SECOND] = _time(0)
    return (job[SIGNALLED] | job[FAILED]) != 0  # type: ignore[no-any-return]


def work(address: int) -> None:
    """One thread's part in the job at `address`."""
    job, outer = _words(address), _get_local(_job_key())  # a signal's handler may launch a kernel of its own
    _set_local(_job_key(), address)
    scratch = _malloc(job[BYTES] + 64)
    if not scratch:
        job[FAILED] = 1
    start = _add(job, CLAIMED, job[CHUNK])
    while start < job[COUNT]:
        stop = start + job[CHUNK] if start + job[CHUNK] < job[COUNT] else job[COUNT]
        if not interrupted():
            _call(job[CALL], start, stop, (scratch + 63) & -64, address)
        _add(job, DONE, stop - start)
        start = _add(job, CLAIMED, job[CHUNK])
    _free(scratch)
    spins = 0
    while _thread() == job[MAIN] and job[DONE] < job[COUNT] and not interrupted():  # OpenMP's own wait is deaf
        spins += 1
        if spins > SPINS:
            _sleep(_NAP)
    _set_local(_job_key(), outer)


def _word(builder: Any, job: Any, word: int) -> Any:
    return builder.gep(builder.inttoptr(job, _I64.as_pointer()), [_I64(word)])


def _define(module: Any, name: str, words: int) -> Any:
    """A builder for a private C function of some words, with no result."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_I64] * words), module.get_unique_name(name))
    function.linkage = "internal"
    return ir.IRBuilder(function.append_basic_block())


def _call_numba(context: Any, builder: Any, job: Any, word: int, kinds: list[Any], values: list[Any]) -> None:
    """Call the Numba function whose address is in a word of the job, and record its exception there."""
    kind = context.call_conv.get_function_type(types.none, kinds)
    function = builder.inttoptr(builder.load(_word(builder, job, word)), kind.as_pointer())
    status, _ = context.call_conv.call_function(builder, function, types.none, kinds, values)
    with builder.if_then(status.is_error, likely=False):
        builder.store(builder.ptrtoint(status.excinfoptr, _I64), _word(builder, job, ERROR))
        builder.store(_I64(1), _word(builder, job, FAILED))


def _define_callback(context: Any, module: Any) -> Any:
    """What `torch_parallel_for` calls: (first thread, last thread, job)."""
    builder = _define(module, "callback", 3)
    job = builder.function.args[2]
    _call_numba(context, builder, job, WORK, [_WORD], [job])
    builder.ret_void()
    return builder.function


def _define_call(context: Any, module: Any, offsets: Any, arguments: Any, stored: Any) -> Any:
    """What `work` calls: (start, stop, scratch, job). It unpacks the arguments and calls the kernel by its address."""
    builder = _define(module, "call", 4)
    start, stop, scratch, job = builder.function.args
    both = builder.load(builder.inttoptr(builder.load(_word(builder, job, ARGUMENTS)), stored.as_pointer()))
    steps, given = (cgutils.unpack_tuple(builder, builder.extract_value(both, k)) for k in (0, 1))
    kinds, values = [_WORD, _WORD], [start, stop]
    if steps:
        kinds.append(offsets)
        values.append(context.make_tuple(builder, offsets, [builder.add(scratch, step) for step in steps]))
    _call_numba(context, builder, job, KERNEL, [*kinds, *arguments], [*values, *given])
    builder.ret_void()
    return builder.function


def _raise_if_stopped(context: Any, builder: Any, job: Any, status: Any) -> None:
    signalled, failed, error = (builder.load(_word(builder, job, word)) for word in (SIGNALLED, FAILED, ERROR))
    with builder.if_then(cgutils.is_not_null(builder, signalled), likely=False):
        context.call_conv.return_exc(builder)
    with builder.if_then(cgutils.is_not_null(builder, error), likely=False):
        internals.raise_again(context, builder, error)
    with builder.if_then(cgutils.is_not_null(builder, failed), likely=False):
        context.call_conv.return_user_exc(builder, MemoryError, ("no memory for a kernel's scratch",))
    with builder.if_then(cgutils.is_not_null(builder, status), likely=False):
        context.call_conv.return_user_exc(builder, RuntimeError, ("torch_parallel_for failed",))


@intrinsic
def _run(context: Any, settings: Any, offsets: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored = cgutils.make_anonymous_struct(builder, values[1:])
        call = _define_call(context, builder.module, offsets, arguments, stored.type)
        words = cgutils.unpack_tuple(builder, values[0])
        words += [builder.ptrtoint(pointer, _I64) for pointer in (call, cgutils.alloca_once_value(builder, stored))]
        words += [_I64(0)] * (JOB_WORDS - len(words))
        job = builder.ptrtoint(cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words)), _I64)
        callback = builder.ptrtoint(_define_callback(context, builder.module), _I64)
        spread = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_I32, [_I64] * 5), _parallel_for.symbol)
        status = builder.call(spread, [_I64(0), words[THREADS], _I64(1), callback, job])
        _raise_if_stopped(context, builder, job, status)

    return _VOID(settings, offsets, arguments), generate


def enter(settings: tuple[int, ...], offsets: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
    """Run a job that begins with `settings`. `offsets` place the kernel's blocks in each thread's scratch."""
    _run(settings, offsets, arguments)
