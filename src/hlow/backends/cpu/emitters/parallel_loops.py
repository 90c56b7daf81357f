"""Loops whose trips run on many threads, with one fork and one join: which do, and the task that does some trips.

A task has a context of its own, whose local memory follows the task's private scratch. Only the calling thread can poll
for Ctrl-C, so the others watch a status word that it sets.

A loop with host calls in its branches is speculative. The first task to reach one stops them all, and the caller starts
again by itself. So the calls are made on its thread, once each and in order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum

from hlow.analysis.cost_model import UNKNOWN_TRIPS
from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.strategy import Strategy, is_worth_a_fork
from hlow.backends.cpu.runtime.abi import BlasUse, RunStatus, Slot
from hlow.buffers.alignment import aligned
from hlow.buffers.thunks import (
    Call,
    For,
    IndependentTrips,
    Launch,
    Slice,
    Space,
    Switch,
    Thunk,
    While,
    sequences_in,
    slices_of,
    walk,
)
from hlow.indexing.rounding import ceil_div
from hlow.ir import Node
from hlow.ir.dtypes import PRED, S32, S64
from hlow.ir.records import dataclass
from hlow.llvm.builder import COLD, Kernel, Unit
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


class _Word(IntEnum):
    """Of the block that a loop's tasks share. The arguments of `run` come first."""

    CONTEXT = 0
    STATUS = 4
    FUNCTION = 5  # as `run`, with the first trip and the last in the two words ahead of its local memory
    GRAIN = 6
    TRIPS = 7
    PRIVATE_BYTES = 8
    CALL_HOST = 9  # for the tasks' contexts


@dataclass(frozen=True)
class ParallelLoop:
    loop: For
    trips: IndependentTrips
    grain: int  # trips to a task
    offsets: dict[Slice, int]  # of the private slices, from a task's local memory: they lie just ahead of it
    private_bytes: int
    blas: BlasUse

    @property
    def tasks(self) -> int:
        return ceil_div(self.loop.count, self.grain)

    def fork(self, k: Kernel, function: str, arguments: Sequence[Pointer]) -> Value:
        """Emit the calls of a function that does `trips_of_task`, and give their RunStatus."""
        context, block = arguments[0], Pointer.stack(k, 8 * (max(_Word) + 1), 8)
        for i, pointer in enumerate(arguments):
            block.store_pointer(pointer, i)
        block.store_pointer(Pointer(k.root, function), _Word.FUNCTION)
        words = {_Word.GRAIN: self.grain, _Word.TRIPS: self.loop.count, _Word.PRIVATE_BYTES: self.private_bytes}
        for word, number in (words | {_Word.STATUS: RunStatus.OK.value}).items():
            block.at(word, S64).store(k.constant(number, S64))
        block.store_pointer(Pointer(k.root, _want_host(k.unit)), _Word.CALL_HOST)
        task, parallel_for = k.unit.outline("trips", _task), context.load_pointer(Slot.PARALLEL_FOR)
        context.store_pointer(Pointer(k.root, k.unit.outline("watch", _watch)), Slot.WHILE_WAITING)
        k.do(f"call void {parallel_for.name}({context}, ptr {task}, {block}, i64 {self.tasks})")
        context.at(Slot.WHILE_WAITING, S64).store(k.constant(0, S64))
        status = block.at(_Word.STATUS, S64)
        if _is_speculative(self.loop):
            with k.when(status.load(S32).eq(RunStatus.WANTS_HOST), rarely=True):
                status.store(k.constant(RunStatus.OK.value, S64))
                block.at(_Word.GRAIN, S64).store(k.constant(self.loop.count, S64))
                block.store_pointer(context.load_pointer(Slot.CALL_HOST), _Word.CALL_HOST)
                k.do(f"call void {task}({block}, i64 0, {context.load_pointer(Slot.LOCAL)})")
        return status.load(S32)

    def set_counters(self, address: Callable[[Slice], Pointer], trip: Value) -> None:
        for counter in self.trips.counters:
            address(counter.slice).store((trip * counter.stride + counter.first).cast(counter.dtype))


def trips_of_task(local: Pointer) -> tuple[Value, Value]:
    return local.at(-2, S64).load(S64), local.at(-1, S64).load(S64)


def parallel_loops(
    thunks: Sequence[Thunk], strategy_of: Callable[[Node], Strategy], threads: int, *, is_awake: bool = False
) -> dict[For, ParallelLoop | str]:
    """How each loop with independent trips runs in parallel, or why it does not. In a loop, workers stay awake."""
    found: dict[For, ParallelLoop | str] = {}
    for thunk in thunks:
        if isinstance(thunk, For) and thunk.independent:
            found[thunk] = _parallel_loop(thunk, thunk.independent, strategy_of, threads, is_awake)
            if isinstance(found[thunk], ParallelLoop):
                inner = (x for x in walk(thunk.body) if isinstance(x, For) and x.independent)
                found |= dict.fromkeys(inner, "a loop around it has the threads")
                continue
        for sequence in sequences_in(thunk):
            found |= parallel_loops(sequence, strategy_of, threads, is_awake=is_awake or not isinstance(thunk, Switch))
    return found


def _parallel_loop(
    loop: For, trips: IndependentTrips, strategy_of: Callable[[Node], Strategy], threads: int, is_awake: bool
) -> ParallelLoop | str:
    cost, cost_shared = (_cost_of(loop.body, strategy_of, n) for n in (1, threads))
    is_unbounded = any(isinstance(x, While) for x in walk(loop.body))
    if not is_unbounded and not is_worth_a_fork(loop.count * cost, is_awake=is_awake):
        return "they have too little work for another thread"
    blas = max((strategy_of(x.node).blas for x in walk(loop.body) if isinstance(x, Launch)), default=BlasUse.NONE)
    in_kernels, across_trips = loop.count * cost_shared, ceil_div(loop.count, threads) * cost
    if blas is BlasUse.THREADED or tuning.PARALLEL_LOOP_MARGIN * in_kernels < across_trips:
        return "its kernels keep more threads busy"
    is_shareable = tuning.PARALLEL_LOOP_MARGIN * cost_shared < cost
    # A second attempt's kernels have one thread, and it would keep the BLAS from whatever the host runs.
    if _is_speculative(loop) and (is_shareable or blas):
        return "they may call the host"
    offsets, nbytes = _private_offsets(loop, trips)
    may_save_memory = is_shareable and not (loop.origin and loop.origin.is_over_tiles)
    if nbytes > (tuning.PARALLEL_LOOP_MOST_BYTES if may_save_memory else tuning.PARALLEL_LOOP_MOST_BYTES_ALONE):
        return "each thread would need too much memory"
    grain = 1 if is_unbounded else min(int(tuning.LEAST_TASK_COST / cost), loop.count // 2)
    grain = max(grain, ceil_div(loop.count, tuning.PARALLEL_LOOP_MOST_TASKS))
    return ParallelLoop(loop, trips, grain, offsets, nbytes, blas)


def _is_speculative(loop: For) -> bool:
    return any(isinstance(x, Call) for x in walk(loop.body))


def _cost_of(thunks: Sequence[Thunk], strategy_of: Callable[[Node], Strategy], threads: int) -> float:
    """The time that they take, if each kernel may have so many threads."""
    cost = 1.0
    for thunk in thunks:
        match thunk:
            case Launch():
                phases = strategy_of(thunk.node).phases
                cost += len(slices_of(thunk)) + sum(x.cost / min(threads, x.tasks(threads)) for x in phases)
            case For(count, body) if count:
                cost += count * _cost_of(body, strategy_of, threads)
            case While(condition, _, body):
                cost += UNKNOWN_TRIPS * _cost_of([*condition, *body], strategy_of, threads)
            case Switch(_, branches):
                cost += max(_cost_of(branch, strategy_of, threads) for branch in branches)
            case _:
                nbytes = sum(x.nbytes for x in slices_of(thunk))
                cost += nbytes / 32 / (threads if nbytes > 2 * tuning.SERIAL_COPY_BYTES else 1)
    return cost


def _private_offsets(loop: For, trips: IndependentTrips) -> tuple[dict[Slice, int], int]:
    """The slices overlap just as they do in the arena, but the gaps between them are closed."""
    counters = [counter.slice for counter in trips.counters]
    used = dict.fromkeys(each for thunk in walk(loop.body) for each in slices_of(thunk))
    own = [x for x in used if x.space is Space.SCRATCH and x not in trips.shared and x not in counters]
    offsets, size, end = {}, 0, 0
    for each in sorted(own, key=lambda x: x.offset):
        end = max(end, each.offset)
        offsets[each] = size - (end - each.offset)
        growth = max(each.offset + aligned(each.nbytes) - end, 0)
        size, end = size + growth, end + growth
    offsets |= {each: size + 8 * i for i, each in enumerate(counters)}
    size = aligned(size + 8 * (len(counters) + 2))
    return {each: offset - size for each, offset in offsets.items()}, size


def _task(k: Kernel) -> None:
    block, number, memory = Pointer.parameter(k), k.parameter(S64), Pointer.parameter(k)
    grain, trips, private = (block.at(i, S64).load(S64) for i in (_Word.GRAIN, _Word.TRIPS, _Word.PRIVATE_BYTES))
    callers, status = block.load_pointer(_Word.CONTEXT), block.at(_Word.STATUS, S64)
    context, local = Pointer.stack(k, 8 * len(Slot), 8), memory.at(private)
    context.copy_from(callers, 8 * len(Slot))
    context.store_pointer(local, Slot.LOCAL)
    context.store_pointer(block.load_pointer(_Word.CALL_HOST), Slot.CALL_HOST)
    is_worker = k.here(PRED, 1, f"icmp ne {memory}, {callers.load_pointer(Slot.LOCAL).name}")
    with k.when(is_worker):
        context.store_pointer(status, Slot.CANCEL)
        context.store_pointer(Pointer(k.root, _give_up(k.unit)), Slot.POLL)
    local.at(-2, S64).store(number * grain)
    local.at(-1, S64).store(k.min(number * grain + grain, trips))
    arguments = context, *map(block.load_pointer, range(1, 4))
    _unless_stopped(k, status, lambda: f"{block.load_pointer(_Word.FUNCTION).name}({', '.join(map(str, arguments))})")
    with k.when(~is_worker):
        callers.store_pointer(context.load_pointer(Slot.RUN_ID), Slot.RUN_ID)  # a custom call may have asked for one


def _watch(k: Kernel) -> None:
    """What the caller does while it waits for the last trips."""
    block = Pointer.parameter(k)
    context = block.load_pointer(_Word.CONTEXT)
    with k.when(k.here(S32, 1, f"load volatile i32, {context.load_pointer(Slot.CANCEL)}").ne(0)):
        _unless_stopped(k, block.at(_Word.STATUS, S64), lambda: f"{context.load_pointer(Slot.POLL).name}({context})")


def _unless_stopped(k: Kernel, status: Pointer, call: Callable[[], str]) -> None:
    """Make a call that gives a RunStatus. The first that is not OK is kept."""
    with k.when(k.here(S32, 1, f"load volatile i32, {status}").eq(RunStatus.OK)):
        new = k.here(S32, 1, f"call i32 {call()}")
        with k.when(new.ne(RunStatus.OK)):
            k.do(f"{k.fresh()} = cmpxchg {status}, i32 {RunStatus.OK.value}, {new} monotonic monotonic")


def _give_up(unit: Unit) -> str:
    """A worker's POLL."""
    k = Kernel(unit, "give_up")
    Pointer.parameter(k)
    return _returning(k, RunStatus.INTERRUPTED)


def _want_host(unit: Unit) -> str:
    """A task's CALL_HOST."""
    k = Kernel(unit, "want_host")
    Pointer.parameter(k), k.parameter(S64), Pointer.parameter(k)
    return _returning(k, RunStatus.WANTS_HOST)


def _returning(k: Kernel, status: RunStatus) -> str:
    k.ret(k.constant(status, S32))
    k.finish(returns="i32", attributes=COLD)
    return f"@{k.name}"
