"""`Executable.profile`: a second copy of the program is compiled, which reads the clock around each step."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hlow.backends.cpu import pipeline
from hlow.backends.cpu.runtime.entry import EntryPoint
from hlow.backends.cpu.runtime.loader import LoadedProgram
from hlow.buffers.thunks import Thunk
from hlow.driver import Build
from hlow.ir import Shape
from hlow.ir.dtypes import S32, S64
from hlow.ir.trees import Array
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.processors import host_target
from hlow.llvm.values import Value
from hlow.tools.inspection import html_report
from hlow.tools.inspection.explain import Explanation, origin_of
from hlow.tools.inspection.formatting import duration, few, printable, table
from hlow.tools.inspection.roofline import measure_roofline, quickest, timed
from hlow.tools.inspection.steps import leaves_of

_MOST_EVENTS = 100_000  # in a trace; the totals count every one


class Timing(NamedTuple):
    """Of one step, over all its runs in one call."""

    runs: int
    seconds: float
    bytes_per_second: float
    flops_per_second: float


class Profile:
    """Where a call's time went. Print it, or take its `data()`, its `html()` or its `trace()`.

    `seconds` is the time of the quickest call with no clocks in it. `timings` has one for each of `explanation.steps`.
    """

    def __init__(self, explanation: Explanation, seconds: float, totals: Array, events: Array) -> None:
        self.explanation, self.seconds, self._events = explanation, seconds, events
        self.roofline = measure_roofline(explanation.options)
        self.timings = []
        for step, (runs, nanoseconds) in zip(explanation.steps, totals.tolist()):
            rate = runs * 1e9 / nanoseconds if nanoseconds > 0 else 0
            self.timings.append(Timing(runs, max(nanoseconds, 0) / 1e9, step.bytes * rate, step.flops * rate))

    def data(self) -> dict[str, Any]:
        data = self.explanation.data()
        steps = [step | timing._asdict() for step, timing in zip(data["steps"], self.timings)]
        return data | {"steps": steps, "seconds": self.seconds, "limits": self.roofline._asdict()}

    def html(self) -> str:
        return html_report.render(self.data(), self.explanation.code)

    def trace(self) -> dict[str, Any]:
        """One call, in the JSON form that Perfetto opens."""
        steps, events = self.explanation.steps, self._events.tolist()
        names = [f"#{step.number} {step.emitter} {few(step.ops, 3)}".rstrip() for step in steps]
        details = [{"outputs": " ".join(step.outputs), "from": origin_of(step)} for step in steps]
        slices = [
            {"name": names[i], "ph": "X", "pid": 1, "tid": 1, "args": details[i]}
            | {"ts": (start - events[0][1]) / 1e3, "dur": (end - start) / 1e3}
            for i, start, end in events
        ]
        return {"traceEvents": slices, "displayTimeUnit": "ns"}

    def __repr__(self) -> str:
        (bandwidth, peak), total = self.roofline, sum(timing.seconds for timing in self.timings) or 1
        ordered = sorted(zip(self.explanation.steps, self.timings), key=lambda pair: -pair[1].seconds)
        rows = (
            (step.number, duration(x.seconds), f"{x.seconds / total:.0%}", x.runs)
            + (f"{x.bytes_per_second / 1e9:.1f}", f"{x.bytes_per_second / bandwidth:.0%}")
            + (f"{x.flops_per_second / 1e9:.1f}", f"{x.flops_per_second / peak:.0%}")
            + (step.emitter, few(step.ops, 3), few(step.outputs, 2), origin_of(step))
            for step, x in ordered
        )
        heads = ">#", ">time", ">share", ">runs", ">GB/s", ">limit", ">GFLOP/s", ">limit", "emitter", "ops", "outputs"
        title = f"{printable(self.explanation.name)}: {duration(self.seconds)} a call"
        limits = f"This machine's limits: {bandwidth / 1e9:.1f} GB/s from memory, {peak / 1e9:.1f} GFLOP/s in f32"
        return "\n".join([title, limits, "", *table((*heads, "from"), rows)])


def profile(build: Build, arguments: Sequence[Array]) -> Profile:
    """A program with side effects is run just once."""
    compilation, options, donated = build.compilation, build.options, build.donated
    has_effects = bool(compilation.normal_form.effects)
    arguments = compilation.dynamic.pad_arguments(arguments) if compilation.dynamic else arguments
    target, clocks = host_target(options.cpu), _Clocks(len(arguments))
    code = pipeline.generate(compilation, target, clocks.around)
    loaded = LoadedProgram(code.program, target, options, build.host)
    clocked = EntryPoint(loaded, [*code.plan.inputs, clocks.shape], code.plan.outputs, code.plan.donations).trusting()

    def fresh() -> list[Array]:
        return [x.copy() if i in donated else x for i, x in enumerate(arguments)]

    record = np.full(clocks.shape.dims, 0, np.int64)  # with its pages already mapped
    events, totals = record[1 : 1 + 3 * _MOST_EVENTS].reshape(-1, 3), record[1 + 3 * _MOST_EVENTS :].reshape(-1, 2)
    all_totals = []

    def clocked_call() -> float:
        record[0] = totals[:] = 0
        seconds = timed(clocked, *fresh(), record)
        all_totals.append(totals.copy())
        return seconds

    seconds = clocked_call()
    if not has_effects:
        quickest(clocked_call)
        plain = replace(build).cpu_image().loaded(options, build.host, donated).run
        seconds = quickest(lambda: timed(plain, *fresh()))
    assert list(clocks.numbers) == leaves_of(code.plan)
    # Each step has its own best time, since a busy machine spoils some step of every call.
    explanation = Explanation(compilation.module.name, code, options)
    return Profile(explanation, seconds, np.min(all_totals, 0), events[: record[0]])


class _Clocks:
    """They write to one more input: a count of events, each event's step, start and end, and each step's totals."""

    def __init__(self, input_number: int) -> None:
        self.input_number = input_number
        self.numbers: dict[Thunk, int] = {}

    @property
    def shape(self) -> Shape:
        return Shape(S64, [1 + 3 * _MOST_EVENTS + 2 * len(self.numbers)])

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
