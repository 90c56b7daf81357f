"""PJRT's errors, and calls into Python, whose exceptions become those. In XLA: PJRT_Error."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from enum import IntEnum

from hlow.backends.cpu.runtime.invocation import call_python, holding_gil
from hlow.errors import ArgumentError, HlowError, UnsupportedError
from hlow.ir.dtypes import S32
from hlow.jax.pjrt.storage import decref, make_storage, object_at, release_pending
from hlow.llvm.runtime_functions import WORD, RuntimeFunction, Word, c_string
from hlow.llvm.structs import Bytes, Field, Struct
from hlow.llvm.symbols import Symbol
from hlow.llvm.values import Value


class ErrorCode(IntEnum):
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13


_CODES = {
    ArgumentError: ErrorCode.INVALID_ARGUMENT,
    UnsupportedError: ErrorCode.UNIMPLEMENTED,
    MemoryError: ErrorCode.RESOURCE_EXHAUSTED,
}


class PjrtError(Struct):
    code = Field()
    message = Field()
    length = Field()
    storage = Field()  # that holds it, or 0 if it lasts for ever


class Args(Struct):
    """How the argument of each of the API's functions starts."""

    head = Bytes(2 * WORD)
    handle = Field()


def fixed_error(code: ErrorCode, message: str, name: str = "") -> Symbol:
    error = PjrtError.forever(code=code, message=c_string(message), length=len(message))
    return Symbol(f"error {code} {name or message}", error.address)


UNIMPLEMENTED = fixed_error(ErrorCode.UNIMPLEMENTED, "hlow's PJRT plug-in does not do this")
OUT_OF_MEMORY = fixed_error(ErrorCode.RESOURCE_EXHAUSTED, "Out of memory")
DELETED = fixed_error(ErrorCode.INVALID_ARGUMENT, "PjrtBuffer has been deleted or donated")
INTERRUPTED = fixed_error(ErrorCode.CANCELLED, "Interrupted")  # Python raises the exception itself
_ABANDONED = fixed_error(ErrorCode.CANCELLED, "Interrupted", "abandoned")  # Python cannot be told to


def destroy_error(k: RuntimeFunction, arguments: Value) -> None:
    error = PjrtError(Args(arguments).handle)
    with k.when(error.address.ne(0)):
        k.call(decref, error.storage)


def ask_python(k: RuntimeFunction, function: Callable[..., None], *numbers: Word) -> Value:
    """Emit a call of a Python function, and give its error or 0."""
    with holding_gil(k):
        k.call(release_pending, 0)
        error = k.call(_outcome, call_python(k, k.python_object(function), *numbers))
    return error


def _outcome(k: RuntimeFunction, result: Value) -> Value:
    k.call("Py_DecRef", result)
    k.return_if(result.ne(0), 0)
    return k.call(take_exception, 0)


def take_exception(k: RuntimeFunction, is_from_signal: Value) -> Value:
    """Clear this thread's Python exception, and give an error for it. The GIL must be held."""
    kind = k.stack(3)
    exception, traceback = kind + WORD, kind + 2 * WORD
    parts = kind, exception, traceback
    k.call("PyErr_Fetch", *parts)
    k.call("PyErr_NormalizeException", *parts)
    result = call_python(k, k.python_object(_error_for), k.load(exception), is_from_signal)
    error = k.variable(k.word(INTERRUPTED))
    with k.when(result.ne(0)):
        error.set(k.call("PyLong_AsLongLong", result))
        k.call("Py_DecRef", result)
    k.call("PyErr_Clear")
    with k.when(result.ne(0) & error.get().eq(INTERRUPTED)):
        # jaxlib would turn it into an error of its own, so Python is told to raise it as soon as it has control again.
        k.call("Py_IncRef", k.load(exception))
        with k.when(k.call("Py_AddPendingCall", k.address_of(_raise), k.load(exception), returns=S32).ne(0)):
            k.call("Py_DecRef", k.load(exception))
            error.set(k.word(_ABANDONED))
    for part in parts:
        k.call("Py_DecRef", k.load(part))
    return error.get()


def _raise(k: RuntimeFunction, exception: Value) -> Word:
    kind = k.load(exception + (object.__basicsize__ - WORD))  # `ob_type` ends an object's header
    k.call("PyErr_SetObject", kind, exception)
    k.call("Py_DecRef", exception)
    return -1


def _error_for(address: int, is_from_signal: int) -> int:
    exception = object_at(address)
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and (is_from_signal or not isinstance(exception, Exception)):
        return INTERRUPTED
    text = str(exception) if isinstance(exception, HlowError) else f"{type(exception).__name__}: {exception}"
    message = text.encode(errors="replace")
    storage = make_storage(PjrtError.nbytes + len(message))
    error = PjrtError(storage.data)
    kind = MemoryError if text.startswith("out of memory") else type(exception)
    error.fill(code=_CODES.get(kind, ErrorCode.INTERNAL), storage=storage.address)
    error.fill(message=error.address + PjrtError.nbytes, length=len(message))
    ctypes.memmove(error.message, message, len(message))
    return int(error.address)
