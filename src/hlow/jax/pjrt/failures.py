"""PJRT's errors, and calls into Python, whose exceptions become those."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from enum import IntEnum

from hlow.backends.cpu.runtime.invocation import call_python, holding_gil
from hlow.errors import ArgumentError, HlowError, UnsupportedError
from hlow.ir.dtypes import S32
from hlow.jax.pjrt.storage import drop, empty_graveyard, make_storage, object_at
from hlow.llvm.runtime_functions import WORD, RuntimeFunction, Word, c_string, immortal
from hlow.llvm.structs import Bytes, Field, Struct
from hlow.llvm.values import Value


class Code(IntEnum):
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13


_CODES = {
    ArgumentError: Code.INVALID_ARGUMENT,
    UnsupportedError: Code.UNIMPLEMENTED,
    MemoryError: Code.RESOURCE_EXHAUSTED,
}


class Error(Struct):
    code = Field()
    message = Field()
    length = Field()
    storage = Field()  # that holds it, or 0 if it lasts for ever


class Arguments(Struct):
    """How the argument of each of the API's functions starts."""

    head = Bytes(2 * WORD)
    handle = Field()


def fixed_error(code: Code, message: str) -> int:
    return int(Error.forever(code=code, message=c_string(message), length=len(message)).address)


UNIMPLEMENTED = fixed_error(Code.UNIMPLEMENTED, "hlow's PJRT plug-in does not do this")
OUT_OF_MEMORY = fixed_error(Code.RESOURCE_EXHAUSTED, "Out of memory")
DELETED = fixed_error(Code.INVALID_ARGUMENT, "Buffer has been deleted or donated")
INTERRUPTED = fixed_error(Code.CANCELLED, "Interrupted")  # Python raises the exception itself
_ABANDONED = fixed_error(Code.CANCELLED, "Interrupted")  # Python cannot be told to


def destroy_error(k: RuntimeFunction, arguments: Value) -> None:
    error = Error(Arguments(arguments).handle)
    with k.when(error.address.ne(0)):
        k.call(drop, error.storage)


def ask_python(k: RuntimeFunction, function: Callable[..., None], *numbers: Word) -> Value:
    """Emit a call of a Python function, and give its error or 0."""
    with holding_gil(k):
        k.call(empty_graveyard, 0)
        error = k.call(_outcome, call_python(k, id(immortal(function)), *numbers))
    return error


def _outcome(k: RuntimeFunction, result: Value) -> Value:
    k.call("Py_DecRef", result)
    k.return_if(result.ne(0), 0)
    return k.call(take_exception, 0)


def take_exception(k: RuntimeFunction, is_from_signal: Value) -> Value:
    """Clear this thread's Python exception, and give an error for it. The GIL must be held."""
    kind = k.stack(3)
    parts = kind, kind + WORD, kind + 2 * WORD
    k.call("PyErr_Fetch", *parts)
    k.call("PyErr_NormalizeException", *parts)
    result = call_python(k, id(immortal(_error_for)), k.load(kind + WORD), is_from_signal)
    error = k.variable(k.word(INTERRUPTED))
    with k.when(result.ne(0)):
        error.set(k.call("PyLong_AsLongLong", result))
        k.call("Py_DecRef", result)
    k.call("PyErr_Clear")
    with k.when(result.ne(0) & error.get().eq(INTERRUPTED)):
        # jaxlib would turn it into an error of its own, so Python is told to raise it as soon as it has control again.
        k.call("Py_IncRef", k.load(kind + WORD))
        with k.when(k.call("Py_AddPendingCall", k.address_of(_raise), k.load(kind + WORD), returns=S32).ne(0)):
            k.call("Py_DecRef", k.load(kind + WORD))
            error.set(k.word(_ABANDONED))
    for part in parts:
        k.call("Py_DecRef", k.load(part))
    return error.get()


def _raise(k: RuntimeFunction, exception: Value) -> Word:
    k.call("PyErr_SetObject", k.load(exception + (object.__basicsize__ - WORD)), exception)
    k.call("Py_DecRef", exception)
    return -1


def _error_for(address: int, is_from_signal: int) -> int:
    exception = object_at(address)
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and (is_from_signal or not isinstance(exception, Exception)):
        return INTERRUPTED
    text = str(exception) if isinstance(exception, HlowError) else f"{type(exception).__name__}: {exception}"
    message = text.encode(errors="replace")
    storage = make_storage(Error.nbytes + len(message))
    error = Error(storage.data)
    code = Code.RESOURCE_EXHAUSTED if text.startswith("out of memory") else _CODES.get(type(exception), Code.INTERNAL)
    error.fill(code=code, storage=storage.address)
    error.fill(message=error.address + Error.nbytes, length=len(message))
    ctypes.memmove(error.message, message, len(message))
    return int(error.address)
