"""Handing a loaded program's calls to Python, for a tool. Its `run` is swapped, so other programs pay nothing."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from hlow.backends.cpu.runtime.abi import RunStatus, Slot
from hlow.backends.cpu.runtime.context import ProgramSettings, settings_of
from hlow.backends.cpu.runtime.invocation import invoke, status_of_python
from hlow.backends.cpu.runtime.loader import LoadedProgram
from hlow.backends.cpu.runtime.thread_pool import waiting
from hlow.errors import DeviceError
from hlow.llvm.runtime_functions import WORD, RuntimeFunction, address_of
from hlow.llvm.values import Value

_FROM_PYTHON = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 4)  # which raises any exception that the call leaves set


class Interception:
    """While it is on, `function` runs in the program's place, given the addresses of its inputs and of its outputs."""

    def __init__(self, program: LoadedProgram, function: Callable[[int, int], None]) -> None:
        self._program, self._function = program, function
        self.original = ProgramSettings.new()
        ctypes.memmove(self.original.address, program.settings.address, ProgramSettings.nbytes)
        program.settings.interceptor = id(function)

    def switch(self, is_on: bool) -> None:
        self._program.settings.run = address_of(_run_in_python) if is_on else self.original.run


def share_random_state(program: LoadedProgram, other: LoadedProgram) -> None:
    """Make one program draw the numbers that the other would."""
    slot = ctypes.c_int64.from_address(program.settings.context + Slot.RANDOM_STATE * WORD)
    slot.value = other.settings.random_state


def call(settings: ProgramSettings, inputs: int, outputs: int) -> None:
    """Run a program on the arrays at those addresses."""
    if _FROM_PYTHON(address_of(_invoke_without_gil))(settings.address, inputs, outputs) == RunStatus.OUT_OF_MEMORY:
        raise DeviceError("out of memory")


def _run_in_python(k: RuntimeFunction, context: Value, inputs: Value, outputs: Value, scratch: Value) -> Value:
    settings = settings_of(k, context)
    with waiting(k, settings):  # the program's own call will count
        status = status_of_python(k, settings.interceptor, inputs, outputs)
    return status


def _invoke_without_gil(k: RuntimeFunction, settings: Value, inputs: Value, outputs: Value) -> Value:
    thread = k.call("PyEval_SaveThread")
    status = k.call(invoke, settings, inputs, outputs)
    k.call("PyEval_RestoreThread", thread)
    return status
