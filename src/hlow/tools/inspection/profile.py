"""`Executable.profile`: a second copy of the program is compiled, which reads the clock around each step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hlow.backends.cpu.runtime.entry import EntryPoint
from hlow.driver import Build
from hlow.ir.trees import Array, shape_of
from hlow.tools.inspection import html_report
from hlow.tools.inspection.clocks import ClockedProgram
from hlow.tools.inspection.explain import Explanation, origin_of
from hlow.tools.inspection.formatting import duration, few, printable, table
from hlow.tools.inspection.roofline import measure_roofline, quickest, timed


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
        return html_report.page(self.data() | html_report.details(self.explanation.code))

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
    compilation, donated = build.compilation, build.donated
    has_effects = bool(compilation.normal_form.effects)
    arguments = compilation.dynamic.pad_arguments(arguments) if compilation.dynamic else arguments
    clocked = ClockedProgram(build)
    plan, record = clocked.code.plan, clocked.new_record()
    record.words.fill(0)  # so that its pages are mapped before the call
    run = EntryPoint(clocked.loaded, [*plan.inputs, shape_of(record.words)], plan.outputs, plan.donations).trusting()
    all_totals = []

    def fresh() -> list[Array]:
        return [x.copy() if i in donated else x for i, x in enumerate(arguments)]

    def clocked_call() -> float:
        record.clear()
        seconds = timed(run, *fresh(), record.words)
        all_totals.append(record.totals.copy())
        return seconds

    seconds = clocked_call()
    if not has_effects:
        quickest(clocked_call)
        image = replace(build).cpu_image()
        plain = image.for_python(build.linked(image), donated).run
        seconds = quickest(lambda: timed(plain, *fresh()))
    # Each step has its own best time, since a busy machine spoils some step of every call.
    return Profile(clocked.explanation, seconds, np.min(all_totals, 0), record.events)
