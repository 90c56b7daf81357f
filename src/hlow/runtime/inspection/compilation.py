"""A program compiled for any target, with every stage kept."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hlow.codegen.kernel import Unit
from hlow.cpu.caller import overwritten_by
from hlow.cpu.kernels import Kernels
from hlow.cpu.program import Probe, emit_program
from hlow.errors import ArgumentError
from hlow.ir import Computation, Module
from hlow.native import emit_assembly
from hlow.native.abi import Program
from hlow.native.processors import named_target
from hlow.options import Options
from hlow.plan import Plan, make_plan
from hlow.plan.thunks import Launch, Thunk, walk
from hlow.runtime import driver
from hlow.runtime.inspection.listing import plan_text
from hlow.runtime.inspection.steps import Emitted
from hlow.target import Target
from hlow.target.gpus import GPUS, Gpu

STAGES = ("hlo", "plan", "llvm", "asm", "ptx")


class Compilation(NamedTuple):
    fused: Computation
    target: Target
    plan: Plan
    text: str
    emitted: dict[Thunk, Emitted]

    def emit(self, stage: str) -> str:
        if stage not in STAGES:
            raise ArgumentError(f"the stages are {', '.join(STAGES)}, not {stage!r}")
        if stage == "ptx" and not self.target.triple.startswith("nvptx"):
            raise ArgumentError(f"{self.target.processor} has no PTX; choose a target such as sm_90")
        if stage == "hlo":
            return str(Module(self.fused.name, self.fused))
        if stage == "plan":
            return plan_text(self.plan, self.emitted)
        return self.text if stage == "llvm" else emit_assembly(self.text, self.target)


def target_named(name: str) -> Target:
    return GPUS.get(name) or named_target(name, others=GPUS)


def for_cpu(
    entry: Computation, target: Target, options: Options, donated: frozenset[int], probe: Probe | None = None
) -> tuple[Compilation, Program]:
    fused, kernels = driver.optimise(entry, target, options), Kernels(Unit(target), options)
    plan = make_plan(fused, lambda fusion: kernels.strategy(fusion).shared_bytes, donated)
    program = emit_program(plan, kernels, probe)

    def emitted() -> Iterator[tuple[Thunk, Emitted]]:
        for thunk in walk(plan.thunks):
            if isinstance(thunk, Launch):
                functions = kernels.functions(thunk.node, overwritten=overwritten_by(thunk))
                yield thunk, Emitted(kernels.strategy(thunk.node).name, [each.symbol for each in functions])

    return Compilation(fused, target, plan, program.text, dict(emitted())), program


def for_gpu(entry: Computation, target: Gpu, options: Options, donated: frozenset[int]) -> Compilation:
    from hlow.gpu.calls import in_declared_layouts
    from hlow.gpu.compiler import Code
    from hlow.gpu.offload import Offload
    from hlow.gpu.offload.routines import suited_to_libraries

    # With no device to ask, NVIDIA's libraries are taken to accept every product.
    offload = Offload(lambda _: True, options) if target.triple.startswith("nvptx") else None
    fused = driver.optimise(suited_to_libraries(in_declared_layouts(entry, "cuda")), target, options, offload)
    code = Code(fused, target, options, donated)
    emitted: dict[Thunk, Emitted] = {
        thunk: Emitted(each.strategy.name, [f"@{code.signatures[n].name}" for n in dict(each.launches)])
        for thunk, each in code.kernels.items()
    }
    for loop, kernel in code.loops.items():
        emitted |= dict.fromkeys(walk([loop]), Emitted("resident loop", [f"@{code.signatures[kernel.number].name}"]))
    return Compilation(fused, target, code.plan, code.text, emitted)
