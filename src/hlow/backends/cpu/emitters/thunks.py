"""Thunks as LLVM code: kernel launches, copies, fills and host calls. In XLA: ThunkExecutor runs them one by one.

They go in a function with the signature of `run`: see `runtime.abi`. Control flow is in `program`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.copies import copy_function
from hlow.backends.cpu.emitters.kernels import KernelEmitter, PhaseFunction, call, pack_arguments
from hlow.backends.cpu.emitters.strategy import Phase
from hlow.backends.cpu.emitters.tasks import GROUP_HEADER, TASK_HEADER, group_task_function, task_function
from hlow.backends.cpu.runtime.abi import BlasUse, RunStatus, Slot
from hlow.buffers.thunks import Call, Copy, Fill, Launch, Slice, Space, Thunk, slices_of, walk
from hlow.codegen.random_state import draw
from hlow.errors import UnsupportedError
from hlow.ir import Computation, DType, Node, Op
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value
from hlow.passes.sharding.primitives import COLLECTIVE, NUMBER, target_of


class ThunkEmitter:
    """`requests` collects the program's host calls."""

    def __init__(self, name: str, thunks: Sequence[Thunk], kernels: KernelEmitter, requests: list[Computation]) -> None:
        k = self.k = Kernel(kernels.unit, name)
        self.kernels, self.requests = kernels, requests
        self.parameters = self.context, inputs, outputs, self.scratch = [Pointer.parameter(k) for _ in range(4)]
        constants = self.context.load_pointer(Slot.CONSTANTS)
        self.tables = {Space.INPUT: inputs, Space.OUTPUT: outputs, Space.CONSTANT: constants}
        self.local, self.imports = self.context.load_pointer(Slot.LOCAL), self.context.load_pointer(Slot.IMPORTS)
        widest = max((len(slices_of(thunk)) for thunk in walk(thunks)), default=0)
        self.block = Pointer.stack(k, 8 * (widest + TASK_HEADER + 1), 8)  # the arguments of one call at a time
        self.on_stack: dict[Slice, Pointer] = {}
        self.private: Mapping[Slice, int] = {}  # in a task of a parallel loop, offsets from its local memory
        self.inlining_budget = 0  # kernels

    def finish(self, *, prefix: str, attributes: str) -> str:
        """Give the name by which to call the function."""
        self.k.ret(self.k.constant(RunStatus.OK, DType.S32))
        self.k.finish(prefix=prefix, returns="i32", attributes=attributes)
        name = self.k.unit.named_by_text(self.k.name)
        self.k.unit.place(f"@{name}")
        return name

    def address(self, each: Slice) -> Pointer:
        return self.on_stack.get(each) or self.place(each)

    def place(self, each: Slice) -> Pointer:
        return self.local.at(self.private[each]) if each in self.private else self.home(each)

    def home(self, each: Slice) -> Pointer:
        if each.space is Space.SCRATCH:
            return self.scratch.at(each.offset)
        return self.tables[each.space].load_pointer(each.number)

    def leaf(self, thunk: Launch | Copy | Fill | Call) -> float:
        """Emit a thunk that holds no others, and say roughly how many instructions it takes."""
        match thunk:
            case Launch(node):
                strategy = self.kernels.strategy(node)
                is_inlined = self._inlines(strategy.phases, self.kernels.job(node).is_tight)
                with self.using_blas(strategy.blas):
                    return self._launch(*self._kernel_of(thunk, is_inlined), is_inlined) + self.cost_of_loops(node)
            case Copy(source, destination) if source.nbytes <= tuning.SERIAL_COPY_BYTES:
                self.address(destination).copy_from(self.address(source), source.nbytes)
                return source.nbytes / 16
            case Fill(destination, 0) if destination.nbytes <= tuning.SERIAL_COPY_BYTES:
                self.address(destination).zero(destination.nbytes)
                return destination.nbytes / 16
            case Copy() | Fill():
                return self._launch([copy_function(self.k.unit, thunk)], [*map(self.address, slices_of(thunk))])
        self._call(thunk)
        if target_of(thunk.node) in (COLLECTIVE, NUMBER):
            return tuning.COLLECTIVE_COST + tuning.COPY_COST_PER_BYTE * sum(x.nbytes for x in slices_of(thunk))
        return float("inf")

    def together(self, launches: Sequence[Launch]) -> float:
        """Emit kernels of one phase each as one job. Each one's block follows its count of tasks, and its length."""
        k, members = self.k, [self._kernel_of(launch) for launch in launches]
        lengths = [GROUP_HEADER + TASK_HEADER + len(pointers) for _, pointers in members]
        block = start = Pointer.stack(k, 8 * sum(lengths), 8)
        total, cost = 0, 0.0
        for ((function,), pointers), length in zip(members, lengths):
            tasks = self._describe(block.at(GROUP_HEADER, DType.S64), function)
            for i, word in enumerate((tasks, length)):
                block.at(i, DType.S64).store(k.constant(word, DType.S64))
            pack_arguments(k, pointers, block.at(GROUP_HEADER + TASK_HEADER, DType.S64))
            block, total, cost = block.at(length, DType.S64), total + tasks, cost + function.phase.cost
        self._parallel_for(group_task_function(k.unit), start, total)
        return cost + sum(self.cost_of_loops(launch.node) for launch in launches)

    def cost_of_loops(self, node: Node) -> float:
        """Nothing bounds the trips of a loop in a reducer, a comparator or a combiner."""
        return float("inf") if Op.LOOP in self.kernels.job(node).fusion.ops else 0

    def _inlines(self, phases: Sequence[Phase], is_tight: bool) -> bool:
        """Decide whether to inline a kernel, and charge the budget if so."""
        if not self.inlining_budget or any(phase.is_shared or phase in self.kernels.cold for phase in phases):
            return False
        most = tuning.TIGHT_LOOP_KERNEL_COST if is_tight else tuning.SMALL_KERNEL_COST
        is_small = sum(phase.cost for phase in phases) <= most
        self.inlining_budget -= is_small
        return is_small

    def _kernel_of(self, launch: Launch, is_inlined: bool = False) -> tuple[list[PhaseFunction], list[Pointer]]:
        pointers = [self.imports, *map(self.address, [launch.workspace, *launch.inputs, *launch.outputs])]
        return self.kernels.functions(launch.node, 0, overwritten_by(launch), is_inlined=is_inlined), pointers

    def _launch(
        self, functions: Sequence[PhaseFunction], pointers: Sequence[Pointer], is_inlined: bool = False
    ) -> float:
        k = self.k
        arguments = pack_arguments(k, pointers, None if is_inlined else self.block.at(TASK_HEADER, DType.S64))
        for function in functions:
            phase = function.phase
            if not self.private and phase.is_worth_a_fork(is_awake=k.scope.depth > 0):
                self._parallel_for(task_function(k.unit), self.block, self._describe(self.block, function))
            else:
                begin, end = k.constant(0, DType.S64), k.constant(phase.units, DType.S64)
                attribute = "alwaysinline" if is_inlined else "noinline"
                call(k, function.symbol, arguments, begin, end, self.local, attribute)
        return sum(function.phase.cost for function in functions) + len(pointers)

    @contextmanager
    def using_blas(self, use: BlasUse) -> Iterator[None]:
        def announce(each: BlasUse) -> None:
            if use is not BlasUse.NONE and not self.private:  # a task's caller has done so
                self.k.do(f"call void {self.context.load_pointer(Slot.USE_BLAS).name}({self.context}, i64 {each})")

        announce(use)
        yield
        announce(BlasUse.NONE)

    def _describe(self, block: Pointer, function: PhaseFunction) -> int:
        """Write a task's header, and say how many tasks there are."""
        k, phase, threads = self.k, function.phase, self.kernels.threads
        block.store_pointer(Pointer(k.root, function.symbol))
        block.at(1, DType.S64).store(k.constant(phase.grain(threads) if phase.is_shared else phase.units, DType.S64))
        block.at(2, DType.S64).store(k.constant(phase.units, DType.S64))
        return phase.tasks(threads)

    def _parallel_for(self, task: str, block: Pointer, count: int) -> None:
        self.kernels.forks = True
        parallel_for = self.context.load_pointer(Slot.PARALLEL_FOR)
        self.k.do(f"call void {parallel_for.name}({self.context}, ptr {task}, {block}, i64 {count})")

    def _call(self, thunk: Call) -> None:
        node = thunk.node
        if node.op is Op.HOST_CALL:
            self.requests.append(node.attrs["request"])
            addresses = pack_arguments(self.k, [self.address(each) for each in slices_of(thunk)], self.block)
            call_host = self.context.load_pointer(Slot.CALL_HOST)
            self.stop_unless_ok(call_host.name, self.context, f"i64 {len(self.requests) - 1}", addresses)
        elif node.op is Op.RNG_GET_AND_UPDATE_STATE:
            state = self.context.load_pointer(Slot.RANDOM_STATE)
            draw(state, self.address(thunk.outputs[0]), node.attrs["delta"], _add_atomically)
        else:
            raise UnsupportedError(f"{node.op} is not supported on the CPU", node.span)

    def poll(self) -> None:
        """Let Ctrl-C stop a loop."""
        k = self.k
        flag = k.here(DType.S32, 1, f"load volatile i32, {self.context.load_pointer(Slot.CANCEL)}")
        with k.when(flag.ne(0), rarely=True):
            self.stop_unless_ok(self.context.load_pointer(Slot.POLL).name, self.context)

    def stop_unless_ok(self, callee: str, *arguments: object) -> None:
        self.return_unless_ok(self.k.here(DType.S32, 1, f"call i32 {callee}({', '.join(map(str, arguments))})"))

    def return_unless_ok(self, status: Value) -> None:
        with self.k.when(status.ne(RunStatus.OK), rarely=True):
            self.k.ret(status)


def overwritten_by(launch: Launch) -> frozenset[int]:
    return frozenset(i for i, each in enumerate(launch.inputs) if each in launch.outputs)


def _add_atomically(word: Pointer, step: Value) -> Value:
    """Several threads may be calling one executable."""
    return word.k.here(step.dtype, 1, f"atomicrmw add {word}, {step} monotonic")
