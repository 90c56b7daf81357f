"""From a fused program to a plan and the LLVM text of its kernels. In XLA: IrEmitterUnnested."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from hlow.analysis.heroes import hero_of
from hlow.backends.code import Emitted
from hlow.backends.gpu.dialects.amdgpu import AmdThread
from hlow.backends.gpu.dialects.nvptx import NvidiaThread
from hlow.backends.gpu.dialects.thread import ALIGNMENT, Thread
from hlow.backends.gpu.emitters.persistent_loop import PersistentLoop
from hlow.backends.gpu.emitters.select import computation_of, strategy_for
from hlow.backends.gpu.emitters.signature import KernelParameter, KernelSignature
from hlow.backends.gpu.emitters.strategy import Frame, Phase, Strategy
from hlow.backends.gpu.targets import Gpu
from hlow.buffers.planning import make_plan
from hlow.buffers.thunks import Call, For, Launch, Slice, Thunk, While, sequences_in, walk
from hlow.codegen.arrays import Buffer
from hlow.codegen.elemental import Elemental
from hlow.ir import Computation, Node, Op, Shape
from hlow.ir.dtypes import S32, S64
from hlow.llvm.builder import Kernel, Unit
from hlow.options import Options

_MOST_ELEMENTS = 1 << 30  # for 32-bit indices; a ragged edge may count as far again


class KernelSequence(NamedTuple):
    """What runs one thunk. Each kernel takes the inputs that are no output, the outputs, and the scratch arrays."""

    strategy: Strategy
    launches: list[tuple[int, tuple[int, ...]]]  # a kernel's number in `GpuCode.signatures`, and the numbers to pass


class LoopKernel(NamedTuple):
    """The persistent kernel that runs a whole loop."""

    number: int
    slices: list[Slice]  # its parameters


class GpuCode:
    """A program's plan, and its kernels. Equal fusions share theirs."""

    def __init__(
        self,
        fused: Computation,
        target: Gpu,
        options: Options,
        donated: Collection[int] = (),
        dialect: type[Thread] | None = None,
        library_workspace: Callable[[Node], int] = lambda _: 0,
    ) -> None:
        self._unit, self._options = Unit(target), options
        self._dialect = dialect or dialect_of(target)
        self._library_workspace = library_workspace
        self._chosen: dict[Any, tuple[Node, Strategy]] = {}
        self._emitted: dict[Any, KernelSequence] = {}
        self.fused, self.target = fused, target
        self.signatures: list[KernelSignature] = []
        self.plan = make_plan(fused, self._workspace, donated)
        self.kernels: dict[Thunk, KernelSequence] = {}
        self.loops: dict[Thunk, LoopKernel] = {}
        self._generate(self.plan.thunks)

    @property
    def text(self) -> str:
        return self._unit.text()

    def emitted(self) -> dict[Thunk, Emitted]:
        found = {}
        for thunk, (strategy, launches) in self.kernels.items():
            found[thunk] = Emitted(strategy.name, [f"@{self.signatures[n].name}" for n in dict(launches)])
        for loop, kernel in self.loops.items():
            emitted = Emitted("persistent loop", [f"@{self.signatures[kernel.number].name}"])
            found |= dict.fromkeys(walk([loop]), emitted)
        return found

    def _choose(self, node: Node) -> tuple[Node, Strategy]:
        """The first fusion equal to this one, and the strategy, which holds that one's own instructions."""
        if node.attrs_key not in self._chosen:
            self._chosen[node.attrs_key] = node, strategy_for(node, self.target, self._options)
        return self._chosen[node.attrs_key]

    def _workspace(self, node: Node) -> int:
        call = library_call_of(node)
        return self._library_workspace(call) if call else self._choose(node)[1].scratch_offsets[-1]

    def _generate(self, thunks: Sequence[Thunk]) -> None:
        for thunk in thunks:
            if isinstance(thunk, Launch | Call) and _is_generated(thunk.node):
                self.kernels[thunk] = self._kernels(thunk)
            elif isinstance(thunk, While | For) and (kernel := self._loop_kernel(thunk)):
                self.loops[thunk] = kernel
            else:
                for sequence in sequences_in(thunk):
                    self._generate(sequence)

    def _loop_kernel(self, thunk: While | For) -> LoopKernel | None:
        def chosen(launch: Launch) -> tuple[Node, Strategy] | None:
            fits = _is_generated(launch.node) and _largest_array(launch.node.attrs["calls"]) <= _MOST_ELEMENTS
            return self._choose(launch.node) if fits else None

        loop = PersistentLoop(thunk, chosen, self.target.tuning)
        if not loop.is_possible:
            return None
        name = f"persistent_loop_{len(self.signatures)}"
        thread = self._dialect(Kernel(self._unit, name, index_type=S32), loop.threads, (1, 1))
        parameters, shared = tuple(loop.emit(thread)), tuple(thread.shared_sizes)
        if sum(n + ALIGNMENT for n in shared) > self.target.shared_bytes:
            return None
        thread.finish()
        is_deterministic = all(phase.is_deterministic for phase in loop.phases)
        self.signatures.append(KernelSignature(name, loop.threads, (1, 1), parameters, shared, is_deterministic))
        return LoopKernel(len(self.signatures) - 1, loop.slices)

    def _kernels(self, thunk: Launch | Call) -> KernelSequence:
        in_place = tuple(thunk.outputs.index(x) if x in thunk.outputs else None for x in thunk.inputs)
        key = thunk.node.attrs_key, in_place
        if key not in self._emitted:
            node, strategy = self._choose(thunk.node)
            numbers: dict[Any, int] = {}
            for phase in strategy.phases:
                if phase.emit not in numbers:
                    numbers[phase.emit] = len(self.signatures)
                    self.signatures.append(self._emit(node, strategy, phase, in_place))
            launches = [(numbers[phase.emit], phase.numbers) for phase in strategy.phases]
            self._emitted[key] = KernelSequence(strategy, launches)
        return self._emitted[key]

    def _emit(self, node: Node, strategy: Strategy, phase: Phase, in_place: Sequence[int | None]) -> KernelSignature:
        """`in_place` has, for each input, the output that overwrites it. Such a buffer is passed once."""
        fusion = computation_of(node)
        name = f"{re.sub('[^a-z]+', '_', strategy.name)}_{len(self.signatures)}"
        largest = max([_largest_array(fusion), *[shape.size for shape in strategy.scratch]])
        k = Kernel(self._unit, name, index_type=S32 if largest <= _MOST_ELEMENTS else S64)
        grid = phase.blocks, phase.blocks_y
        parameters: list[KernelParameter] = []
        thread = self._dialect(k, phase.threads, grid)

        def declare(role: str, number: int, shape: Shape) -> Buffer:
            parameters.append(KernelParameter(f"{role} {number} ({shape})", shape.nbytes, role != "input"))
            return Buffer(thread.buffer(shape.nbytes, readonly=role == "input"), shape, ALIGNMENT)

        inputs = {x: declare("input", i, x.shape) for i, x in enumerate(fusion.parameters) if in_place[i] is None}
        outputs = [declare("output", i, x.shape) for i, x in enumerate(fusion.results)]
        scratch = [declare("scratch", i, shape) for i, shape in enumerate(strategy.scratch)]
        for x, output in zip(fusion.parameters, in_place):
            if output is not None:
                inputs[x] = Buffer(outputs[output].pointer, x.shape, ALIGNMENT)
        numbers = [thread.number() for _ in phase.numbers]
        element = Elemental(k, inputs)
        phase.emit(Frame(thread, thread.block, fusion, element, outputs, scratch, numbers, thread.block_y))
        thread.finish()
        return KernelSignature(
            name, phase.threads, grid, tuple(parameters), tuple(thread.shared_sizes), phase.is_deterministic, node.span
        )


def dialect_of(target: Gpu) -> type[Thread]:
    return AmdThread if target.triple.startswith("amdgcn") else NvidiaThread


def library_call_of(node: Node) -> Node | None:
    """The instruction that a fusion leaves to a library, if it does."""
    hero = hero_of(node.attrs["calls"]) if node.op is Op.FUSION else None
    return hero if hero and hero.op is Op.LIBRARY_CALL else None


def _is_generated(node: Node) -> bool:
    return node.op in (Op.FUSION, Op.RNG_GET_AND_UPDATE_STATE) and not library_call_of(node)


def _largest_array(fusion: Computation) -> int:
    """The most elements that an index may have to count, in an array that is stored or not, or in padding."""
    sizes = [shape.size for node in fusion.nodes for shape in node.type.leaves()]
    sizes += [_largest_array(node.attrs["calls"]) for node in fusion.nodes if node.op is Op.FUSION]
    for node in fusion.nodes:
        for axis in node.attrs.get("padding", ()) + node.attrs.get("window", ()):
            sizes.append(max(map(abs, axis)) * max(node.operands[0].dims + next(node.type.leaves()).dims))
    return max(sizes)
