"""Runs a program on the CPU with a forbidden page beside every buffer. A stray access ends the process.

The kernels are those of an ordinary compile. Only `run` differs: it takes each slice of scratch from a table of
addresses, and keeps none on its stack, so that each can have pages of its own.
"""

import ctypes
import mmap
from unittest import mock

import numpy as np
from support.pipeline import compilation_of

from hlow.backends.cpu import pipeline, tuning
from hlow.backends.cpu.emitters import program as emitter
from hlow.backends.cpu.runtime.abi import RunStatus, Slot
from hlow.backends.cpu.runtime.loader import LoadedProgram
from hlow.buffers.alignment import ALIGNMENT
from hlow.buffers.thunks import Launch, Space, walk
from hlow.llvm.processors import host_target
from hlow.llvm.runtime_functions import address_in
from hlow.llvm.structs import Words, words_at
from hlow.runtime.host import Host

_WORD = ctypes.c_int64
_protect = ctypes.CFUNCTYPE(ctypes.c_int, _WORD, _WORD, ctypes.c_int)(("mprotect", ctypes.CDLL(None)))
_Run = ctypes.PYFUNCTYPE(ctypes.c_int, *[_WORD] * 4)
_ParallelFor = ctypes.CFUNCTYPE(None, *[_WORD] * 4)
_Task = ctypes.PYFUNCTYPE(None, *[_WORD] * 3)
_Poll = ctypes.CFUNCTYPE(ctypes.c_int, _WORD)
_FORBIDDEN = 1 << 20  # bytes on each side, so that a stride too many lands there too


class Fences:
    """Buffers filled with `poison`, each hard against the forbidden pages at its end, or at its start."""

    def __init__(self, *, at_end, poison):
        self.at_end, self.poison, self._margins = at_end, poison, []

    def bytes(self, count, alignment=1):
        size = count + -count % mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * _FORBIDDEN), np.uint8)
        assert _protect(address_in(memory), _FORBIDDEN, 0) == 0
        assert _protect(address_in(memory) + _FORBIDDEN + size, _FORBIDDEN, 0) == 0
        memory[_FORBIDDEN:][:size] = self.poison
        start = _FORBIDDEN + ((size - count) // alignment * alignment if self.at_end else 0)
        self._margins += [memory[_FORBIDDEN:start], memory[start + count : _FORBIDDEN + size]]
        return np.ndarray([count], np.uint8, memory, start)

    def copy(self, array, *, is_writeable=False):
        copy = self.bytes(array.nbytes)
        copy[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if copy.size and not is_writeable:
            before = address_in(copy) % mmap.PAGESIZE
            assert _protect(address_in(copy) - before, before + copy.size, mmap.PROT_READ) == 0
        return copy

    def are_intact(self):
        return all((margin == self.poison).all() for margin in self._margins)


class Fenced:
    """A program, compiled to run within `Fences`."""

    def __init__(self, program, donated=(), **options):
        self._numbers, home = {}, emitter._ControlFlowEmitter.home

        def from_table(runner, each):
            if each.space is not Space.SCRATCH:
                return home(runner, each)
            return runner.scratch.load_pointer(self._numbers.setdefault(each, len(self._numbers)))

        with (
            mock.patch.object(emitter._ControlFlowEmitter, "home", from_table),
            mock.patch.multiple(tuning, STACK_SLICE_BYTES=0, TABLE_LEAST_LAUNCHES=1 << 30),
        ):
            compilation = compilation_of(program, donated, **options)
            code, objects = pipeline.machine_code(compilation, host_target(compilation.options.cpu))
        self.plan, self._program, self._donated = code.plan, code.program, donated
        self._results = compilation.signature[1]
        self._loaded = LoadedProgram(code.program, code.target, compilation.options, Host("cpu"), objects)
        self._workspaces = {thunk.workspace for thunk in walk(self.plan.thunks) if isinstance(thunk, Launch)}
        self.task_counts = []  # of each phase that the last run shared out

    def run(self, arguments, fences, *, backwards=False, most_trips=None):
        """The results; or None if while loops make more than `most_trips` trips. `backwards` is the tasks' order."""
        plan, settings = self.plan, self._loaded.settings
        inputs = [fences.copy(x, is_writeable=i in self._donated) for i, x in enumerate(arguments)]
        outputs = [
            inputs[plan.donations[i]] if i in plan.donations else fences.bytes(shape.nbytes)
            for i, shape in enumerate(plan.outputs)
        ]
        scratch = [fences.bytes(x.nbytes, ALIGNMENT if x in self._workspaces else 1) for x in self._numbers]
        constants = [fences.copy(x) for x in self._program.constants]
        *tables, constant_table = [Words(map(address_in, each)) for each in (inputs, outputs, scratch, constants)]
        local, random_state = fences.bytes(self._program.local_bytes, ALIGNMENT), fences.bytes(16)
        ctypes.memmove(address_in(random_state), settings.random_state, 16)
        self.task_counts, trips = [], iter(range(most_trips or 0))

        def parallel_for(context, task, block, count):
            self.task_counts.append(count)
            for number in range(count)[:: -1 if backwards else 1]:
                local[:] = fences.poison
                _Task(task)(block, number, address_in(local))

        callbacks = (
            _ParallelFor(parallel_for),
            _Poll(lambda context: RunStatus.OK if next(trips, -1) >= 0 else RunStatus.INTERRUPTED),
        )
        slots, polls = words_at(settings.context, len(Slot)), Words([bool(most_trips)])
        slots[Slot.PARALLEL_FOR], slots[Slot.POLL] = (ctypes.cast(x, ctypes.c_void_p).value for x in callbacks)
        slots[Slot.LOCAL], slots[Slot.RANDOM_STATE] = address_in(local), address_in(random_state)
        slots[Slot.CONSTANTS], slots[Slot.CANCEL] = constant_table.address, polls.address
        context = Words(slots)
        status = _Run(settings.run)(context.address, *(table.address for table in tables))
        assert fences.are_intact(), "something was written beside a buffer"
        if status == RunStatus.OK:
            return [np.ndarray(shape.dims, shape.dtype.numpy, x) for x, shape in zip(outputs, self._results)]
        assert status == RunStatus.INTERRUPTED
        return None
