"""A second copy of a CPU program, which reads the clock around each step."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from hlow.backends.cpu import pipeline
from hlow.backends.cpu.runtime import interception
from hlow.backends.cpu.runtime.loader import LoadedProgram
from hlow.buffers.thunks import Thunk
from hlow.driver import Build
from hlow.ir.dtypes import S32, S64
from hlow.ir.trees import Array
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.processors import host_target
from hlow.llvm.runtime_functions import address_in
from hlow.llvm.structs import Words, words_at
from hlow.llvm.values import Value
from hlow.tools.inspection.explain import Explanation
from hlow.tools.inspection.steps import leaves_of

_MOST_EVENTS = 100_000  # of one call; the totals count every one


class Record:
    """What the clocks write in one call, to one more input: a count of events, the events, and the totals."""

    def __init__(self, steps: int) -> None:
        self.words = np.empty(1 + 3 * _MOST_EVENTS + 2 * steps, np.int64)
        self.totals = self.words[1 + 3 * _MOST_EVENTS :].reshape(-1, 2)  # each step's runs and nanoseconds
        self.clear()

    def clear(self) -> None:
        self.words[0] = self.totals[:] = 0

    @property
    def events(self) -> Array:
        """Each one's step, start and end."""
        return self.words[1 : 1 + 3 * self.words[0]].reshape(-1, 3)


class ClockedProgram:
    def __init__(self, build: Build) -> None:
        compilation, options = build.compilation, build.options
        self._input_count = len(compilation.normal_form.parameters)
        target, clocks = host_target(options.cpu), _Clocks(self._input_count)
        self.code = code = pipeline.generate(compilation, target, clocks.around)
        assert list(clocks.numbers) == leaves_of(code.plan)
        self.loaded = LoadedProgram(code.program, target, options, build.host)
        self.explanation = Explanation(compilation.module.name, code, options)

    def new_record(self) -> Record:
        return Record(len(self.explanation.steps))

    def call(self, inputs: int, outputs: int, record: Record) -> None:
        """In place of the program itself, on the same addresses."""
        with_record = Words([*words_at(inputs, self._input_count), address_in(record.words)])
        interception.call(self.loaded.settings, with_record.address, outputs)


class _Clocks:
    def __init__(self, input_number: int) -> None:
        self.input_number = input_number
        self.numbers: dict[Thunk, int] = {}

    @contextmanager
    def around(self, thunk: Thunk, inputs: Pointer) -> Iterator[None]:
        k, number = inputs.k, self.numbers.setdefault(thunk, len(self.numbers))
        moments = Pointer.stack(k, 32, 8)  # two timespecs
        _read_clock(k, moments)
        _read_clock(k, moments.at(16))
        yield
        arguments = inputs.load_pointer(self.input_number), k.constant(number, S64), moments
        k.do(k.call_text("void", k.unit.outline("record", _record), *arguments))


def _record(k: Kernel) -> None:
    """The clock was read twice before the step, which tells how much of the time is the clock's own."""
    record, number, moments = Pointer.parameter(k), k.parameter(S64), Pointer.parameter(k)
    now = Pointer.stack(k, 16, 8)
    _read_clock(k, now)
    before, start, end = map(_nanoseconds, (moments, moments.at(16), now))
    totals, count = record.at(number * 2 + (1 + 3 * _MOST_EVENTS), S64), record.load(S64)
    totals.store(totals.load(S64) + 1)
    totals.at(8).store(totals.at(8).load(S64) + (end - start) - k.min(start - before, end - start))
    with k.when(count < _MOST_EVENTS):
        record.store(count + 1)
        for i, value in enumerate((number, start, end), 1):
            record.at(count * 3 + i, S64).store(value)


def _read_clock(k: Kernel, timespec: Pointer) -> None:
    k.here(S32, 1, k.call_text("i32", "@clock_gettime", k.constant(time.CLOCK_MONOTONIC, S32), timespec))


def _nanoseconds(timespec: Pointer) -> Value:
    return timespec.load(S64) * 1_000_000_000 + timespec.at(8).load(S64)
