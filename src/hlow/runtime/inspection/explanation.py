"""`Executable.explain`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from hlow.errors import ArgumentError
from hlow.ir import Module
from hlow.native import host_target
from hlow.options import Options
from hlow.runtime import driver
from hlow.runtime.compiling import compiling
from hlow.runtime.inspection import compilation, page
from hlow.runtime.inspection.compilation import Compilation
from hlow.runtime.inspection.limits import measure_limits
from hlow.runtime.inspection.memory import memory_of
from hlow.runtime.inspection.reasons import unfused_in
from hlow.runtime.inspection.steps import Step, describe
from hlow.runtime.inspection.tables import amount, few, printable, ranges, table
from hlow.runtime.replicated import Replicas
from hlow.target import Target
from hlow.target.gpus import Gpu

_MOST_LIVE = 12  # in the text; the data has all


class Explanation:
    """What the compiler made of a program. Print it, or take its `data()`, its `html()` or a stage from `emit`."""

    def __init__(self, name: str, compiled: Compilation, options: Options) -> None:
        self.name, self.compiled, self.options = name, compiled, options
        self.steps = describe(compiled.plan, compiled.emitted)
        self.unfused = unfused_in(compiled.plan)
        self.memory = memory_of(compiled.plan, self.steps)

    def emit(self, stage: str) -> str:
        """The program as "hlo" (fused), "plan", "llvm", "asm" or "ptx"."""
        return self.compiled.emit(stage)

    def data(self) -> dict[str, Any]:
        """All of it, fit for `json.dumps`."""
        return {
            "name": self.name,
            "target": self.compiled.target.processor,
            "steps": list(map(dataclasses.asdict, self.steps)),
            "unfused": [each._asdict() for each in self.unfused],
            "memory": dataclasses.asdict(self.memory),
        }

    def html(self) -> str:
        """A page that needs no other file."""
        is_here = self.compiled.target == host_target(self.options.cpu)
        limits = {"limits": measure_limits(self.options)._asdict()} if is_here else {}
        return page.render(self.data() | limits, self.compiled)

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        kernels = sum(step.kind == "kernel" for step in self.steps)
        yield f"{printable(self.name)} for {self.compiled.target.processor}: {kernels} kernel{'s' * (kernels != 1)}\n"
        heads = ">#", "emitter", "ops", "inputs", "outputs", ">bytes", ">FLOPs", "within", "from"
        yield from table(heads, map(_row, self.steps))
        if copies := [step for step in self.steps if step.kind == "copy"]:
            yield "\nCopies"
            yield from table((">#", "of", "because"), ((x.number, x.outputs[0], x.reason) for x in copies))
        if self.unfused:
            yield "\nNot fused"
            yield from table((">from", ">to", "value", "because"), self.unfused)
        memory = self.memory
        parts = [
            f"{part} {amount(getattr(memory, part), 'B')}" for part in ("inputs", "outputs", "constants", "scratch")
        ]
        yield f"\nPeak memory: {amount(memory.total, 'B')} ({', '.join(parts)})"
        if live := memory.live_at_peak:
            yield f"Live in scratch at step {memory.peak_step}" + ", the largest" * (len(live) > _MOST_LIVE)
            rows = ((amount(x.bytes, "B"), x.shape, x.first, x.last) for x in live[:_MOST_LIVE])
            yield from table((">bytes", "value", ">made at", ">last used"), rows)


def explain(
    module: Module,
    target: Target,
    options: Options,
    donated: frozenset[int] = frozenset(),
    replicas: Replicas | None = None,
) -> Explanation:
    """With `replicas`, of the program that each of them runs."""
    if module.specialize:
        raise ArgumentError(f"{module.name} has symbolic sizes, so it needs arguments to settle them")
    with compiling():
        entry, _ = driver.prepare(module, options)
        if replicas:
            entry = replicas.lower(entry, "cpu", deterministic=options.deterministic)
        if isinstance(target, Gpu):
            return Explanation(module.name, compilation.for_gpu(entry, target, options, donated), options)
        return Explanation(module.name, compilation.for_cpu(entry, target, options, donated)[0], options)


def origin_of(step: Step) -> str:
    if step.sources:
        return few([os.path.basename(source) for source in step.sources], 2)
    return f"line{'s' * (len(step.lines) > 1)} {few(ranges(step.lines), 3)}" if step.lines else ""


def _row(step: Step) -> tuple[object, ...]:
    arrays = few(step.inputs, 2), few(step.outputs, 2)
    work = amount(step.bytes, "B"), amount(step.flops)
    return step.number, step.emitter, few(step.ops, 3), *arrays, *work, ", ".join(step.within), origin_of(step)
