"""The table of functions through which a typed handler calls back, and its state. In XLA: xla/ffi/ffi_api.cc.

Each function takes one struct of arguments, and gives 0 or an error. All are machine code; only the device ordinal
asks Python.
"""

from __future__ import annotations

import ctypes
import functools
import struct

from hlow.buffers.alignment import ALIGNMENT
from hlow.ir.dtypes import S32
from hlow.llvm.runtime_functions import WORD, Function, RuntimeFunction, Word, addresses_of, immortal
from hlow.llvm.structs import Bytes, Field, Struct, Words, words_at
from hlow.llvm.values import Value
from hlow.runtime.custom_calls import ffi_tasks
from hlow.runtime.custom_calls.ffi_tasks import argument
from hlow.runtime.custom_calls.native_sites import CODES, Error, new_error
from hlow.runtime.custom_calls.registry import STAGES

NEWEST = 5  # minor version
_STATE_SINCE = 3  # before that, the arguments for state had another layout
_INTERNAL_FUNCTIONS = 64  # more than XLA has
_JUMP_BUFFER_WORDS = 64
_ADVICE = """XLA keeps any type or instantiate stage that it was given before hlow's first use, so call \
jax.devices("hlow") before jax.ffi.register_ffi_type and register_ffi_target"""


class State(Struct):
    type_id = Field()
    value = Field()
    deleter = Field()


class Context(Struct):
    """XLA_FFI_ExecutionContext, which handlers only pass back. Each call has its own."""

    version = Field()
    device_ordinal = Field()  # a function that gives it
    site_state = Field()  # the address of `instantiate`'s
    run_id = Field()  # its address
    later_states = Bytes((len(STAGES) - 1) * State.nbytes)


class StateType(Struct):
    type_id = Field()
    deleter = Field()
    next = Field()


class Globals(Struct):
    types = Field()  # a list of StateType
    last_run_id = Field()
    escape_key = Field()  # of the thread-local address of a jmp_buf


_GLOBALS = Globals.singleton()
ctypes.CDLL(None).pthread_key_create(ctypes.c_void_p(_GLOBALS.field_address("escape_key")), None)


@functools.cache
def register_type(id_address: int, info_address: int = 0) -> None:
    """Take a type for state, as its XLA_FFI_TypeId and perhaps its XLA_FFI_TypeInfo. XLA may have given it an id."""
    type_id = ctypes.c_int64.from_address(id_address)
    type_id.value = type_id.value or id_address  # unlike any that XLA counts up to
    deleter = words_at(info_address, 3)[2] if info_address else 0
    _GLOBALS.fill(types=StateType.forever(type_id=type_id.value, deleter=deleter, next=_GLOBALS.types).address)


def delete_state(state: State) -> None:
    if state.deleter:
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(state.deleter)(state.value)


@functools.cache
def table() -> int:
    """The address of XLA_FFI_Api."""
    _, internal, *functions = addresses_of(
        _call_or_escape,  # here, so that it is never optimised or inlined
        _escape,
        *(_create_error, _describe_error, _destroy_error),
        _refusing("a handler cannot register another"),
        _refusing("hlow runs typed handlers on the host, where there is no stream"),
        _refusing("a handler cannot register a type; use jax.ffi.register_ffi_type"),
        _refusing("hlow gives a handler no user data"),
        *(_set_state, _get_state, _allocate, _free, ffi_tasks.schedule, ffi_tasks.count_threads),
        *(ffi_tasks.create_future, ffi_tasks.set_available, ffi_tasks.set_error, _get_run_id, _get_device_ordinal),
        _refusing("hlow has no extension to the FFI"),
        _get_custom_options,
    )
    words = [0, 3 * WORD, 0, NEWEST << 32, immortal(Words([internal] * _INTERNAL_FUNCTIONS)).address, *functions]
    return immortal(Words([(1 + len(words)) * WORD, *words])).address


def _error(k: RuntimeFunction, code: str, message: str) -> Value:
    return k.call(new_error, CODES.index(code), k.string(message), len(message))


def _refusing(message: str) -> Function:
    def refuse(k: RuntimeFunction, arguments: Value) -> Value:
        return _error(k, "UNIMPLEMENTED", message)

    return refuse


def call_handler(k: RuntimeFunction, handler: Value, frame: Word) -> Value:
    """Emit a call of a handler. XLA's internal functions cannot report failure, so a call of one jumps out of it."""
    key = _GLOBALS.seen_by(k).escape_key
    outer = k.call("pthread_getspecific", key)  # a handler may itself run a program
    error = k.call(_call_or_escape, handler, frame)
    k.call("pthread_setspecific", key, outer)
    return error


def _call_or_escape(k: RuntimeFunction, handler: Value, frame: Value) -> Value:
    jump = k.stack(_JUMP_BUFFER_WORDS)
    with k.when(k.call("_setjmp", jump, returns=S32).ne(0)):  # LLVM is not told that it returns twice: use no variable
        k.return_(_error(k, "UNIMPLEMENTED", "its handler needs XLA's internal API, which only XLA has"))
    k.call("pthread_setspecific", _GLOBALS.seen_by(k).escape_key, jump)
    return k.call(handler, frame)


def _escape(k: RuntimeFunction) -> None:
    k.call("_longjmp", k.call("pthread_getspecific", _GLOBALS.seen_by(k).escape_key), 1)


def _create_error(k: RuntimeFunction, arguments: Value) -> Value:
    text = k.load(argument(arguments, 0))
    return k.call(new_error, k.load(argument(arguments, 1), S32), text, k.call("strlen", text))


def _describe_error(k: RuntimeFunction, arguments: Value) -> None:
    error = Error(k.load(argument(arguments, 0)))
    k.store(argument(arguments, 1), error.message)
    with k.when(arguments + k.load(arguments) > argument(arguments, 2)):  # only newer headers have room for it
        k.store(argument(arguments, 2), error.code, S32)


def _destroy_error(k: RuntimeFunction, arguments: Value) -> None:
    k.call("free", k.load(argument(arguments, 0)))


def _state_and_type(k: RuntimeFunction, arguments: Value) -> tuple[State, Value]:
    context, stage = Context(k.load(argument(arguments, 0))), k.load(argument(arguments, 1), S32)
    with k.when((context.version < _STATE_SINCE) | (stage < 0) | (stage >= len(STAGES))):
        k.return_(_error(k, "UNIMPLEMENTED", f"state needs version 0.{_STATE_SINCE} of XLA's FFI headers, or later"))
    address = k.select(stage.eq(0), context.site_state, State.nth(context.later_states, stage - 1).address)
    return State(address), k.load(k.load(argument(arguments, 2)))


def _set_state(k: RuntimeFunction, arguments: Value) -> Value:
    state, type_id = _state_and_type(k, arguments)
    with k.when(state.type_id.ne(0)):
        k.return_(_error(k, "FAILED_PRECONDITION", "the state is already set"))
    entry = k.variable(_GLOBALS.seen_by(k).types)
    with k.repeat() as leave_if:
        leave_if(entry.get().eq(0))
        known = StateType(entry.get())
        with k.when(known.type_id.eq(type_id)):
            state.fill(type_id=type_id, value=k.load(argument(arguments, 3)), deleter=known.deleter)
            k.return_(0)
        entry.set(known.next)
    return _error(k, "FAILED_PRECONDITION", f"the state's type is not registered. {_ADVICE}")


def _get_state(k: RuntimeFunction, arguments: Value) -> None:
    state, type_id = _state_and_type(k, arguments)
    with k.when(state.type_id.eq(0) | state.type_id.ne(type_id)):
        k.return_(_error(k, "NOT_FOUND", f"no stage has set a state of this type. {_ADVICE}"))
    k.store(argument(arguments, 3), state.value)


def _allocate(k: RuntimeFunction, arguments: Value) -> None:
    size, alignment = (k.load(argument(arguments, i)) for i in (1, 2))
    with k.when(k.call("posix_memalign", argument(arguments, 3), k.max(alignment, ALIGNMENT), size, returns=S32).ne(0)):
        k.return_(_error(k, "RESOURCE_EXHAUSTED", "there is no scratch memory of that size and alignment"))


def _free(k: RuntimeFunction, arguments: Value) -> None:
    k.call("free", k.load(argument(arguments, 2)))


def _get_run_id(k: RuntimeFunction, arguments: Value) -> None:
    run_id = Context(k.load(argument(arguments, 0))).run_id
    with k.when(k.load(run_id).eq(0)):
        k.store(run_id, k.atomic_rmw("add", _GLOBALS.seen_by(k).field_address("last_run_id"), 1) + 1)
    k.store(argument(arguments, 1), k.load(run_id))


def _get_device_ordinal(k: RuntimeFunction, arguments: Value) -> None:
    k.store(argument(arguments, 1), k.call(Context(k.load(argument(arguments, 0))).device_ordinal), S32)


def _get_custom_options(k: RuntimeFunction, arguments: Value) -> None:
    k.store(argument(arguments, 1), k.constant_bytes(struct.pack("6q", 6 * WORD, 0, 0, 0, 0, 0)))  # an empty dictionary
