"""Kernel emission: fusions and row pipelines as LLVM functions. Fusions that are equal up to names share theirs.

Every function has one signature, `void (ptr arguments, i64 begin, i64 end, ptr local)`, and does units `begin` to `end`
of a phase. `arguments` is an array of addresses: the imports, the shared scratch, the inputs, then the outputs.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Container, Sequence
from functools import cache, partial

from hlow.analysis.arrays import HloValue, results_of, steps_of, value_of
from hlow.analysis.heroes import hero_of
from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.select import strategy_for
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase, Strategy, threads_for
from hlow.buffers.alignment import aligned
from hlow.codegen.arrays import Buffer
from hlow.codegen.elemental import Elemental
from hlow.indexing.rounding import round_up
from hlow.ir import Computation, DType, Node
from hlow.ir.digests import digest_of
from hlow.ir.fusions import FusionKind
from hlow.ir.records import dataclass
from hlow.llvm.builder import COLD, Kernel, Unit
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value
from hlow.options import Options

_FIRST_ARRAY = 2


@dataclass(frozen=True)
class PhaseFunction:
    symbol: str
    phase: Phase


class KernelEmitter:
    def __init__(self, unit: Unit, options: Options, tight: Container[Computation] = ()) -> None:
        self.unit, self.options, self.tight = unit, options, tight
        self.threads = threads_for(unit.target, options)
        self.imports: dict[str, int] = {}
        self.strategies: dict[tuple[Computation, int, bool], Strategy] = {}
        self.first: dict[Computation, Computation] = {}  # of equal fusions; strategies refer to its nodes
        self._known: dict[tuple[Node, int], tuple[Job, Strategy]] = {}  # comparing fusions is slow
        self._digest_of = cache(digest_of)
        self.names: dict[tuple[Phase, frozenset[int]], str] = {}  # by what it overwrites, too
        self.cold: Container[object] = ()
        self.forks = False  # whether any kernel has been shared among threads

    def strategy(self, node: Node, rows: int = 0) -> Strategy:
        """How a fusion runs, alone or as a stage of a pipeline of so many rows."""
        return (self._known.get((node, rows)) or self._choose(node, rows))[1]

    def job(self, node: Node, rows: int = 0) -> Job:
        """Its fusion stands for all that equal this node's."""
        return (self._known.get((node, rows)) or self._choose(node, rows))[0]

    def _choose(self, node: Node, rows: int) -> tuple[Job, Strategy]:
        fusion = self.first.setdefault(node.attrs["calls"], node.attrs["calls"])
        job = Job(fusion, self.unit.target, self.options, rows or node.attrs["rows"], fusion in self.tight)
        is_pipeline = node.attrs["kind"] is FusionKind.ROW_PIPELINE
        key = fusion, job.rows, is_pipeline
        if key not in self.strategies:
            self.strategies[key] = self._pipeline(job) if is_pipeline else strategy_for(job)
        self._known[node, rows] = job, self.strategies[key]
        return self._known[node, rows]

    def functions(
        self, node: Node, rows: int = 0, overwritten: frozenset[int] = frozenset(), *, is_inlined: bool = False
    ) -> list[PhaseFunction]:
        """A function for each phase. `overwritten` are the inputs that share memory with an output."""
        unit, functions = self.unit, []
        for number, phase in enumerate(self.strategy(node, rows).phases):
            name = self.names.get((phase, overwritten))
            name = name or unit.name_for("kernel", partial(self._key, node, rows, number, overwritten))
            if not (unit.has_text if is_inlined else unit.has_code)(f"@{name}"):
                name = self._emit(name, self.job(node, rows).fusion, phase, overwritten, whole=not rows)
            if not is_inlined:
                unit.place(f"@{name}")
            self.names[phase, overwritten] = name
            functions.append(PhaseFunction(f"@{name}", phase))
        return functions

    def _key(self, node: Node, rows: int, number: int, overwritten: frozenset[int]) -> object:
        """All that a phase's text depends on, but for the target and the tuning: its `Job`, and what `_emit` reads."""
        job, phase = self.job(node, rows), self.strategy(node, rows).phases[number]
        is_pipeline = node.attrs["kind"] is FusionKind.ROW_PIPELINE
        stages = [self._key(stage, job.rows, 0, frozenset()) for stage in steps_of(job.fusion)] if is_pipeline else []
        described = vars(job) | {"fusion": self._digest_of(job.fusion), "target": None}
        return described, stages, number, not rows, sorted(overwritten), phase in self.cold

    def _emit(self, name: str, fusion: Computation, phase: Phase, overwritten: frozenset[int], *, whole: bool) -> str:
        """Write a function, and give its name. That changes if it has imports, whose slots are this program's."""
        k, slots = Kernel(self.unit, name), []
        arguments = Pointer.parameter(k, readonly=True)
        begin, end, local = k.parameter(DType.S64), k.parameter(DType.S64), Pointer.parameter(k)
        if whole and not phase.is_shared:
            begin, end = k.constant(0, DType.S64), k.constant(phase.units, DType.S64)
        arrays = []
        for i, x in enumerate([*fusion.parameters, *fusion.results]):
            readonly = i < len(fusion.parameters) and i not in overwritten
            arrays.append(Buffer(arguments.load_pointer(_FIRST_ARRAY + i, readonly=readonly), x.shape))
        inputs, outputs = arrays[: len(fusion.parameters)], arrays[len(fusion.parameters) :]

        def imported(name: str) -> Pointer:
            slots.append(self.imports.setdefault(name, len(self.imports)))
            return arguments.load_pointer(0, readonly=True).load_pointer(slots[-1])

        element = Elemental(k, dict(zip(fusion.parameters, inputs)))
        phase.emit(Frame(k, fusion, element, inputs, outputs, arguments.load_pointer(1), local, begin, end, imported))
        is_cold = phase in self.cold and k.names <= tuning.MOST_COLD_VALUES
        k.finish(attributes=COLD if is_cold else "")
        return self.unit.named_by_text(name) if slots else name

    def _pipeline(self, job: Job) -> Strategy:
        """Run every stage on a tile of rows, then go on to the next tile. What passes between them stays in cache."""
        fusion, rows, stages = job.fusion, job.rows, steps_of(job.fusion)
        strategies = [self.strategy(stage, rows) for stage in stages]
        phases = [strategy.phases[0] for strategy in strategies]
        exported = {value_of(result): i for i, result in enumerate(fusion.results)}
        made = [value for stage in stages for value in results_of(stage)]
        row_bytes = {value: value.shape.nbytes // rows for value in made}

        has_dot = any(hero_of(stage.attrs["calls"]) for stage in stages)
        tile = max(
            job.target.l1_bytes // (2 * max(row_bytes.values())), tuning.PIPELINE_LEAST_DOT_ROWS if has_dot else 1
        )
        tile = min(tile, max(rows // max(tuning.PIPELINE_LEAST_TILES, tuning.UNITS_PER_THREAD * job.threads), 1))
        tile = round_up(tile, math.lcm(tuning.GEMM_USUAL_MR if has_dot else 1, *(phase.multiple for phase in phases)))
        offsets, local_bytes = {}, 0
        for value in made:
            if value not in exported:
                offsets[value] = local_bytes
                local_bytes += aligned(tile * row_bytes[value])

        emitter = weakref.proxy(self)  # or a cycle would keep the whole program for Python's collector to go through

        def emit(frame: Frame) -> None:
            k = frame.k
            with k.loop(frame.begin, frame.end, tile) as top:

                def address(value: HloValue) -> Pointer:
                    if value in offsets:  # placed so that the tile's first row falls on its start
                        return frame.local.at(offsets[value] - top * row_bytes[value])
                    if value in exported:
                        return frame.outputs[exported[value]].pointer
                    return frame.inputs[int(value.node.attrs["number"])].pointer

                for stage in stages:
                    arrays = [value_of(x) for x in stage.operands] + [value for value in made if value.node is stage]
                    # A stage has no shared scratch, and calls no library.
                    arguments = pack_arguments(k, [frame.shared, frame.shared, *map(address, arrays)])
                    (function,) = emitter.functions(stage, rows)
                    call(k, function.symbol, arguments, top, k.min(top + tile, frame.end), frame.local.at(local_bytes))

        phase = Phase(emit, rows, sum(phase.unit_cost for phase in phases), tile, own_share=0, stages=phases)
        names = " + ".join(strategy.name for strategy in strategies)
        return Strategy(f"rows ({names})", [phase], 0, local_bytes + max(each.local_bytes for each in strategies))


def pack_arguments(k: Kernel, pointers: Sequence[Pointer], block: Pointer | None = None) -> Pointer:
    block = block or Pointer.stack(k, 8 * len(pointers), 8)
    for i, pointer in enumerate(pointers):
        block.store_pointer(pointer, i)
    return block


def call(
    k: Kernel, callee: str, arguments: Pointer, begin: Value, end: Value, local: Pointer, attribute: str = "noinline"
) -> None:
    k.do(f"call void {callee}({arguments}, {begin}, {end}, {local}) {attribute}")
