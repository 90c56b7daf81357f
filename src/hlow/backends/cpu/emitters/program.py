"""The whole plan as the function `run` (see `runtime.abi`), with control flow. In XLA: WhileThunk, ConditionalThunk.

`run` is only a list of calls, or a table of them, so LLVM spends no effort on it. Each outermost loop that is not cold
is outlined, with its tiny kernels inlined and its small slices on the stack, which LLVM promotes to registers (SROA).
LLVM's time grows faster than a function does, so a very long sequence, loop or switch is outlined in parts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from operator import methodcaller

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.kernels import KernelEmitter
from hlow.backends.cpu.emitters.overlap import overlapped
from hlow.backends.cpu.emitters.parallel_loops import ParallelLoop, trips_of_task
from hlow.backends.cpu.emitters.thunks import ThunkEmitter
from hlow.backends.cpu.emitters.tiers import cold_functions
from hlow.backends.cpu.runtime.abi import BlasUse, CpuProgram
from hlow.buffers.alignment import ALIGNMENT
from hlow.buffers.thunks import Call, For, Launch, Plan, Slice, Space, Switch, Thunk, While, slices_of, walk, written_by
from hlow.ir import Computation, DType
from hlow.ir.records import NamedTuple
from hlow.llvm.builder import COLD
from hlow.llvm.pointers import Pointer
from hlow.passes.sharding.primitives import collective_in

# Emits code before and after a thunk that has none inside it. It is given the addresses of the inputs.
Probe = Callable[[Thunk, Pointer], AbstractContextManager[None]]


class _Shared(NamedTuple):
    """What all of a program's functions share."""

    kernels: KernelEmitter
    requests: list[Computation]
    uses: Counter[Slice]
    probe: Probe | None
    parallel: Mapping[For, ParallelLoop | str]


def emit_program(
    plan: Plan, kernels: KernelEmitter, parallel: Mapping[For, ParallelLoop | str], probe: Probe | None = None
) -> CpuProgram:
    private_bytes = max((x.private_bytes for x in parallel.values() if isinstance(x, ParallelLoop)), default=0)
    kernels.cold = cold_functions(plan.thunks, kernels.strategy, kernels.threads)
    emitter = _ControlFlowEmitter("run", plan.thunks, _Shared(kernels, [], _uses(plan.thunks), probe, parallel))
    cost = emitter.sequence(plan.thunks)
    entry = emitter.finish(prefix="", attributes=COLD)
    may_wait = emitter.requests or any(each.blas for each in kernels.strategies.values())
    return CpuProgram(
        text=kernels.unit.text(),
        constants=tuple(plan.constants),
        imports=tuple(kernels.imports),
        requests=tuple(emitter.requests),
        scratch_bytes=plan.scratch_bytes,
        local_bytes=private_bytes + max((strategy.local_bytes for strategy in kernels.strategies.values()), default=0),
        is_parallel=kernels.forks or private_bytes > 0,
        is_brief=cost <= tuning.BRIEF_PROGRAM_COST and not may_wait,
        exposed=tuple(
            (x.space.name, x.number, x.nbytes) for x in _exposed(plan.thunks) if x.space is not Space.SCRATCH
        ),
        cost=cost,
        has_loops=any(isinstance(thunk, For | While) for thunk in walk(plan.thunks)),
        entry=entry,
    )


class _ControlFlowEmitter(ThunkEmitter):
    """Each method that emits thunks says roughly how many instructions they take."""

    def __init__(self, name: str, thunks: Sequence[Thunk], shared: _Shared, *, is_loop: bool = False) -> None:
        super().__init__(name, thunks, shared.kernels, shared.requests)
        self.shared, self.is_loop = shared, is_loop
        self.is_split = _weight(thunks) > tuning.MOST_FUNCTION_WEIGHT  # its thunks are too many for one function
        self.task_loop: For | None = None  # of which this function does only a task's trips

    def sequence(self, thunks: Sequence[Thunk]) -> float:
        if self.is_split and len(thunks) > 1:
            return sum(self.outlined(part, methodcaller("sequence", part)) for part in _parts(thunks))
        if self.shared.probe or self.private:  # a probe times one thunk at a time, and a task has one thread
            return sum(map(self.thunk, thunks))
        steps = overlapped(thunks, self.kernels, is_awake=self.k.scope.depth > 0)
        cost = 0.0
        for is_plain, group in groupby(steps, self.is_plain):
            run = list(group)
            launches = [x for step in run for x in _launches_in(step)] if is_plain else []
            work = sum(phase.cost for x in launches for phase in self.kernels.strategy(x.node).phases)
            if len(launches) >= tuning.TABLE_LEAST_LAUNCHES and work >= len(launches) * tuning.TABLE_LEAST_COST:
                self.as_table(run)
                cost += work + sum(self.cost_of_loops(x.node) for x in launches)
            else:
                cost += sum(self.together(step) if isinstance(step, list) else self.thunk(step) for step in run)
        return cost

    def is_plain(self, step: Thunk | list[Launch]) -> bool:
        """Whether a table can do it. A hot loop stays code, for the sake of its registers."""
        if self.is_loop or not isinstance(step, Launch | list):
            return False
        return isinstance(step, list) or self.kernels.strategy(step.node).blas is BlasUse.NONE

    def as_table(self, steps: Sequence[Thunk | list[Launch]]) -> None:
        from hlow.backends.cpu.emitters.launch_tables import LaunchTable  # a small program does without it

        table = LaunchTable(self.kernels, is_awake=self.k.scope.depth > 0)
        for step in steps:
            if isinstance(step, Launch):
                table.add(step)
            else:
                table.add_group(_launches_in(step))
        table.emit(self.k, self.parameters)

    def thunk(self, thunk: Thunk) -> float:
        match thunk:
            case For() if not self.private and isinstance(parallel := self.shared.parallel.get(thunk), ParallelLoop):
                return self.in_parallel(parallel)
            case For() | While() if self.wants_registers(thunk):
                return self.outlined([thunk], methodcaller("in_registers", thunk), is_hot_loop=True)
            case For(count, body):
                with self.k.loop(*(trips_of_task(self.local) if thunk is self.task_loop else (0, count))):
                    cost = self.sequence(body) + 1
                    if cost > tuning.SMALL_KERNEL_COST or count * cost > tuning.MOST_UNPOLLED_COST:
                        self.poll()
                return count * cost if count else 0  # the cost may be infinite
            case While(condition, predicate, body):
                with self.k.repeat() as leave_if:
                    self.sequence(condition)
                    leave_if(~self.address(predicate).load(DType.PRED))
                    self.sequence(body)
                    self.poll()
                return float("inf")
            case Switch(choice, branches):
                cost = self.switch(choice, branches, 0)
                may_part_ways = any(isinstance(x, Call) and collective_in(x.node) for x in walk([thunk]))
                return float("inf") if may_part_ways else cost
        probe = self.shared.probe
        with probe(thunk, self.tables[Space.INPUT]) if probe else nullcontext():
            return self.leaf(thunk)

    def switch(self, choice: Slice, branches: Sequence[list[Thunk]], first: int) -> float:
        """`first` is the number of the first of these branches. Unsigned, a choice out of range is beyond the last."""
        if len(branches) == 1:
            return self.sequence(branches[0])
        half = len(branches) // 2

        def arm(some: Sequence[list[Thunk]], number: int) -> float:
            emit: Callable[[_ControlFlowEmitter], float] = methodcaller("switch", choice, some, number)
            return self.outlined([x for branch in some for x in branch], emit) if self.is_split else emit(self)

        with self.k.when(self.address(choice).load(DType.U32) < first + half):
            cost = arm(branches[:half], first)
        with self.k.otherwise():
            return max(cost, arm(branches[half:], first + half))

    def outlined(
        self, thunks: Sequence[Thunk], emit: Callable[[_ControlFlowEmitter], float], *, is_hot_loop: bool = False
    ) -> float:
        """Emit some thunks as a function of their own, and call it."""
        name = self.k.unit.reserve("loop" if is_hot_loop else "part")
        inner = _ControlFlowEmitter(name, thunks, self.shared, is_loop=is_hot_loop)
        inner.private = self.private
        cost = emit(inner)
        name = inner.finish(prefix="internal", attributes="noinline" if is_hot_loop else COLD)
        self.stop_unless_ok(f"@{name}", *self.parameters)
        return cost

    def in_parallel(self, parallel: ParallelLoop) -> float:
        k, loop = self.k, parallel.loop
        is_hot = loop not in self.kernels.cold and _weight([loop]) <= tuning.MOST_FUNCTION_WEIGHT
        task = _ControlFlowEmitter(k.unit.reserve("loop"), [loop], self.shared, is_loop=is_hot)
        task.private, task.task_loop = parallel.offsets, loop
        parallel.set_counters(task.place, trips_of_task(task.local)[0])
        cost = task.in_registers(loop, parallel.trips.shared & _written([loop])) if is_hot else task.thunk(loop)
        name = task.finish(prefix="internal", attributes="noinline" if is_hot else COLD)
        with self.using_blas(parallel.blas):
            status = parallel.fork(k, f"@{name}", self.parameters)
        self.return_unless_ok(status)
        parallel.set_counters(self.address, k.constant(loop.count, DType.S64))
        return cost

    def wants_registers(self, loop: For | While) -> bool:
        """Not if it forks: the tasks cannot see this function's stack."""
        if self.is_loop or loop in self.kernels.cold or loop is self.task_loop:
            return False
        forks = any(isinstance(self.shared.parallel.get(x), ParallelLoop) for x in walk([loop]) if isinstance(x, For))
        return not forks and _weight([loop]) <= tuning.MOST_FUNCTION_WEIGHT

    def in_registers(self, loop: For | While, shared: Container[Slice] = ()) -> float:
        """Emit a loop with its tiny kernels inlined, and its small slices on the stack, but for those `shared`."""
        uses = _uses([loop])
        small = [each for each in uses if 0 < each.nbytes <= tuning.STACK_SLICE_BYTES and each not in shared]
        small = small[: tuning.MOST_STACK_SLICES]
        exposed = _exposed([loop])
        self.on_stack = {x: Pointer.stack(self.k, x.nbytes, ALIGNMENT if x in exposed else 32) for x in small}
        self.inlining_budget = tuning.MOST_INLINED_KERNELS
        # Only these have memory of their own all through the loop; the others' may be shared.
        lasting = [x for x in small if x.space is not Space.SCRATCH or uses[x] < self.shared.uses[x]]
        for each in lasting:
            self.on_stack[each].copy_from(self.place(each), each.nbytes)
        cost = self.thunk(loop)
        for each in filter(_written([loop]).__contains__, lasting):
            self.place(each).copy_from(self.on_stack[each], each.nbytes)
        return cost


def _launches_in(step: Thunk | list[Launch]) -> list[Launch]:
    return step if isinstance(step, list) else [step] if isinstance(step, Launch) else []


def _uses(thunks: Sequence[Thunk]) -> Counter[Slice]:
    return Counter(each for thunk in walk(thunks) for each in slices_of(thunk))


def _written(thunks: Sequence[Thunk]) -> set[Slice]:
    return {each for thunk in walk(thunks) for each in written_by(thunk)}


def _exposed(thunks: Sequence[Thunk]) -> Counter[Slice]:
    """The slices that C code may see, and count on the alignment of."""
    return _uses([thunk for thunk in walk(thunks) if isinstance(thunk, Call)])


def _weight(thunks: Sequence[Thunk]) -> int:
    return sum([1 + len(slices_of(thunk)) for thunk in walk(thunks)])


def _parts(thunks: Sequence[Thunk]) -> Iterator[Sequence[Thunk]]:
    """Runs of thunks that each fit in one function, or are one thunk."""
    start = total = 0
    for i, thunk in enumerate(thunks):
        weight = _weight([thunk])
        if total and total + weight > tuning.MOST_FUNCTION_WEIGHT:
            yield thunks[start:i]
            start, total = i, 0
        total += weight
    yield thunks[start:]
