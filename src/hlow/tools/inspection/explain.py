"""`Executable.explain`: a report of a program's kernels, copies and memory."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hlow.backends.code import Code
from hlow.backends.compilation import Compilation
from hlow.backends.cpu import pipeline as cpu_pipeline
from hlow.backends.gpu.targets import GPUS
from hlow.driver import Build, Input
from hlow.errors import ArgumentError, counted
from hlow.ir import Module
from hlow.llvm.machine_code import emit_assembly
from hlow.llvm.processors import host_target, named_target
from hlow.options import Options
from hlow.runtime.collectives.replicas import Replicas
from hlow.runtime.host import Host
from hlow.system.compiling import compiling
from hlow.tools.inspection import html_report
from hlow.tools.inspection.communication import Communication, communication_in
from hlow.tools.inspection.formatting import amount, few, printable, ranges, table
from hlow.tools.inspection.memory_usage import memory_of
from hlow.tools.inspection.plan_printer import plan_text
from hlow.tools.inspection.reasons import unfused_in
from hlow.tools.inspection.roofline import measure_roofline
from hlow.tools.inspection.steps import PlanStep, describe, loop_notes

_STAGES = ("hlo", "plan", "llvm", "asm", "ptx")
_MOST_LIVE = 12  # in the text; the data has all


class Explanation:
    """What the compiler made of a program. Print it, or take its `data()`, its `html()` or a stage from `emit`."""

    def __init__(self, name: str, code: Code, options: Options, collectives: Sequence[Communication] = ()) -> None:
        self.name, self.code, self.options, self.collectives = name, code, options, collectives
        self.steps = describe(code.plan, code.emitted())
        self.unfused = unfused_in(code.plan)
        self.loops = loop_notes(code.plan, code.threading() if isinstance(code, cpu_pipeline.CpuCode) else {})
        self.memory = memory_of(code.plan, self.steps)

    def emit(self, stage: str) -> str:
        """The program as "hlo" (fused), "plan", "llvm", "asm" or "ptx"."""
        code = self.code
        if stage not in _STAGES:
            raise ArgumentError(f"the stages are {', '.join(_STAGES)}, not {stage!r}")
        if stage == "ptx" and not code.target.triple.startswith("nvptx"):
            raise ArgumentError(f"{code.target.processor} has no PTX; choose a target such as sm_90")
        if stage == "hlo":
            return str(Module(code.fused.name, code.fused))
        if stage == "plan":
            return plan_text(code.plan, code.emitted())
        return code.text if stage == "llvm" else emit_assembly(code.text, code.target)

    def data(self) -> dict[str, Any]:
        """All of it, fit for `json.dumps`."""
        return {
            "name": self.name,
            "target": self.code.target.processor,
            "steps": list(map(dataclasses.asdict, self.steps)),
            "unfused": [each._asdict() for each in self.unfused],
            "loops": [each._asdict() for each in self.loops],
            "collectives": [each._asdict() for each in self.collectives],
            "memory": dataclasses.asdict(self.memory),
        }

    def html(self) -> str:
        """A page that needs no other file."""
        is_here = self.code.target == host_target(self.options.cpu)
        limits = {"limits": measure_roofline(self.options)._asdict()} if is_here else {}
        return html_report.page(self.data() | limits | html_report.details(self.code))

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        kernels = sum(step.kind == "kernel" for step in self.steps)
        yield f"{printable(self.name)} for {self.code.target.processor}: {counted(kernels, 'kernel')}\n"
        heads: Sequence[str] = ">#", "emitter", "ops", "inputs", "outputs", ">bytes", ">FLOPs", "within", "from"
        yield from table(heads, map(_row, self.steps))
        if copies := [step for step in self.steps if step.kind == "copy"]:
            yield "\nCopies"
            yield from table((">#", "of", "because"), ((x.number, x.outputs[0], x.reason) for x in copies))
        if self.unfused:
            yield "\nNot fused"
            yield from table((">from", ">to", "value", "because"), self.unfused)
        if self.loops:
            yield "\nLoops"
            yield from table((">loop", "from", "threads"), self.loops)
        if self.collectives:
            yield f"\nCollectives: each device receives {amount(sum(x.bytes for x in self.collectives), 'B')}"
            heads = "op", "result", ">devices", ">bytes", "within", "from", "for"
            yield from table(heads, map(_collective_row, self.collectives))
        memory = self.memory
        parts = [
            f"{part} {amount(getattr(memory, part), 'B')}" for part in ("inputs", "outputs", "constants", "scratch")
        ]
        yield f"\nPeak memory: {amount(memory.total, 'B')} ({', '.join(parts)})"
        if live := memory.live_at_peak:
            yield f"Live in scratch at step {memory.peak_step}" + (", the largest" if len(live) > _MOST_LIVE else "")
            rows = ((amount(x.bytes, "B"), x.shape, x.first, x.last) for x in live[:_MOST_LIVE])
            yield from table((">bytes", "value", ">made at", ">last used"), rows)


def explain(build: Build, generate: Callable[[Compilation], Code]) -> Explanation:
    """`generate` is a back end's pipeline."""
    interface = build.input.interface
    if interface.specialize:
        raise ArgumentError(f"{interface.name} has symbolic sizes, so it needs arguments to settle them")
    if build.replicas and build.replicas.spread:  # as threads, since the other ranks need not be asking too
        build = dataclasses.replace(build, replicas=Replicas(build.input.module(), build.replicas.count, None))
    with compiling():
        code, replicas = generate(build.compilation), build.replicas
        collectives = communication_in(build.input.module(), replicas.partitioning) if replicas else []
        return Explanation(interface.name, code, build.options, collectives)


def explain_for(target: str, module: Module, options: Options, replicas: Replicas | None = None) -> Explanation:
    """For a processor that this machine need not have. With `replicas`, of the program that each of them runs."""
    build = Build(Input.of(module), options, Host("cuda" if target in GPUS else "cpu"), replicas=replicas)
    if gpu := GPUS.get(target):
        from hlow.backends.gpu import pipeline

        # With no device to ask, NVIDIA's libraries are taken to accept every GEMM and convolution.
        libraries = pipeline.VendorLibraries(accepts=lambda _: gpu.triple.startswith("nvptx"))
        return explain(build, lambda x: pipeline.generate(x, gpu, libraries))
    cpu = named_target(target, others=GPUS)
    return explain(build, lambda x: cpu_pipeline.generate(x, cpu))


def origin_of(step: PlanStep | Communication) -> str:
    if step.sources:
        return few([os.path.basename(source) for source in step.sources], 2)
    noun = "lines" if len(step.lines) > 1 else "line"
    return f"{noun} {few(ranges(step.lines), 3)}" if step.lines else ""


def _row(step: PlanStep) -> tuple[object, ...]:
    arrays = few(step.inputs, 2), few(step.outputs, 2)
    work = amount(step.bytes, "B"), amount(step.flops)
    return step.number, step.emitter, few(step.ops, 3), *arrays, *work, ", ".join(step.within), origin_of(step)


def _collective_row(x: Communication) -> tuple[object, ...]:
    return x.op, x.result, x.devices, amount(x.bytes, "B"), ", ".join(x.within), origin_of(x), x.reason
