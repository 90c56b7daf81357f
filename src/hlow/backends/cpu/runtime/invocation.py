"""One call of a program: its context and arena, its host calls, and Ctrl-C.

A Python exception is left set on the calling thread, and the status says that there is one.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hlow.backends.cpu import tuning
from hlow.backends.cpu.runtime.abi import RunStatus, Slot
from hlow.backends.cpu.runtime.allocator import allocate, release
from hlow.backends.cpu.runtime.context import ProgramSettings, set_flushing, settings_of
from hlow.backends.cpu.runtime.thread_pool import running, start_thread, waiting
from hlow.buffers.alignment import ALIGNMENT
from hlow.ir.dtypes import S32
from hlow.llvm.runtime_functions import WORD, RuntimeFunction, Word, immortal
from hlow.llvm.structs import Field, Struct
from hlow.llvm.symbols import Symbol
from hlow.llvm.values import Value
from hlow.system import cancellation


class Alarm(Struct):
    """Python handles signals only on its main thread, and only when asked: this says when a loop there should ask."""

    is_due = Field(S32)
    main_thread = Field()


ALARM = Alarm.singleton()
# What a loop on any other thread watches.
_STOP_FLAG = Symbol("stop flag", ctypes.addressof(immortal(cancellation.IS_ANY_ASKED)))


def invoke(k: RuntimeFunction, address: Value, inputs: Value, outputs: Value) -> Value:
    """Run the program whose ProgramSettings are at `address`, and give its RunStatus. The GIL may be held or not."""
    settings = ProgramSettings(address)
    small = k.stack(tuning.STACK_ARENA_BYTES // WORD, ALIGNMENT)
    nbytes = arena_bytes(settings)
    arena = k.variable(small)
    with k.when(nbytes > tuning.STACK_ARENA_BYTES):
        arena.set(k.call(allocate, nbytes))
    scratch = arena.get()
    k.return_if(scratch.eq(0), RunStatus.OUT_OF_MEMORY)
    status = run_program(k, settings, settings.run, _flag_to_watch(k), inputs, outputs, scratch)
    with k.when(scratch.ne(small)):
        k.call(release, scratch)
    return status


def arena_bytes(settings: ProgramSettings) -> Value:
    nbytes: Value = settings.scratch_bytes + settings.threads * settings.local_bytes
    return nbytes


def run_program(
    k: RuntimeFunction, settings: ProgramSettings, run: Value, flag: Word, inputs: Value, outputs: Value, arena: Value
) -> Value:
    """Emit a call of `run`, whose loops poll while the `flag` is set."""
    context = k.stack(len(Slot))
    k.call("memcpy", context, settings.context, len(Slot) * WORD)
    k.store(context + Slot.LOCAL * WORD, arena + settings.scratch_bytes)
    k.store(context + Slot.CANCEL * WORD, flag)
    with _flushing(k, settings.flushes), running(k, settings):
        status = k.call(run, context, inputs, outputs, arena, returns=S32)
    return status


def call_host(k: RuntimeFunction, context: Value, request: Value, addresses: Value) -> Value:
    settings, error = settings_of(k, context), k.variable(k.word(0))
    native = settings.natives + request * (2 * WORD)
    with k.when(k.load(native).ne(0)):
        with _flushing(k, 0):
            error.set(k.call(k.load(native), k.load(native + WORD), addresses, context + Slot.RUN_ID * WORD))
        k.return_if(error.get().eq(0), RunStatus.OK)
    with waiting(k, settings):  # Python may wait, or call another program
        status = status_of_python(k, settings.server, request, addresses, error.get())
    return status


def status_of_python(k: RuntimeFunction, function: Word, *numbers: Word) -> Value:
    with _flushing(k, 0), holding_gil(k):
        result = call_python(k, function, *numbers)
        k.call("Py_DecRef", result)
    return k.choose(result.eq(0), RunStatus.HOST_ERROR, RunStatus.OK)


def poll(k: RuntimeFunction, context: Value) -> Value:
    """Run Python's signal handlers, and set the alarm again. So it ticks only while some loop is running."""
    with k.when(~is_main_thread(k)):
        k.return_(status_of_python(k, k.python_object(cancellation.check)))
    alarm = ALARM.seen_by(k)
    alarm.is_due = 0
    with k.when(~start_thread(k, _ring_later, 0)):
        alarm.is_due = 1
    with _flushing(k, 0), holding_gil(k):
        has_raised = k.call("PyErr_CheckSignals", returns=S32).ne(0)
    return k.choose(has_raised, RunStatus.INTERRUPTED, RunStatus.OK)


def _flag_to_watch(k: RuntimeFunction) -> Value:
    return k.choose(is_main_thread(k), ALARM.seen_by(k).field_address("is_due"), _STOP_FLAG)


def is_main_thread(k: RuntimeFunction) -> Value:
    return k.call("pthread_self").eq(ALARM.seen_by(k).main_thread)


def _ring_later(k: RuntimeFunction, unused: Value) -> None:
    k.call("usleep", tuning.POLL_MICROSECONDS)
    ALARM.seen_by(k).is_due = 1


@contextmanager
def holding_gil(k: RuntimeFunction) -> Iterator[None]:
    state = k.call("PyGILState_Ensure", returns=S32)
    yield
    k.call("PyGILState_Release", state)


def call_python(k: RuntimeFunction, function: Word, *numbers: Word) -> Value:
    """Emit a call of a Python function on integers. It gives a new reference, or 0 after an exception."""
    arguments = k.call("PyTuple_New", len(numbers))
    for i, number in enumerate(numbers):
        k.call("PyTuple_SetItem", arguments, i, k.call("PyLong_FromLongLong", number))
    result = k.call("PyObject_CallObject", function, arguments)
    k.call("Py_DecRef", arguments)
    return result


@contextmanager
def _flushing(k: RuntimeFunction, flushes: Word) -> Iterator[None]:
    before = k.call(set_flushing, flushes)
    yield
    k.call(set_flushing, before)


def _reset_alarm() -> None:
    ALARM.fill(is_due=1, main_thread=threading.main_thread().ident or 0)


_reset_alarm()
os.register_at_fork(after_in_child=_reset_alarm)
