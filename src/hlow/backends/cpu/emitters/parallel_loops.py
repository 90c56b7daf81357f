"""Loops whose trips run on many threads, with one fork and one join: which do, and the task that does some trips.

A task has a context of its own, whose local memory follows the task's private scratch. Only the calling thread can poll
for Ctrl-C, so the others watch a status word that it sets.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.strategy import Strategy, is_worth_a_fork
from hlow.backends.cpu.runtime.abi import BlasUse, RunStatus, Slot
from hlow.buffers.alignment import aligned
from hlow.buffers.thunks import (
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
        task, parallel_for = k.unit.outline("trips", _task), context.load_pointer(Slot.PARALLEL_FOR)
        context.store_pointer(Pointer(k.root, k.unit.outline("watch", _watch)), Slot.WHILE_WAITING)
        k.do(f"call void {parallel_for.name}({context}, ptr {task}, {block}, i64 {self.tasks})")
        context.at(Slot.WHILE_WAITING, S64).store(k.constant(0, S64))
        return block.at(_Word.STATUS, S64).load(S32)

    def set_counters(self, address: Callable[[Slice], Pointer], trip: Value) -> None:
        for counter in self.trips.counters:
            address(counter.slice).store((trip * counter.stride + counter.first).cast(counter.dtype))


def trips_of_task(local: Pointer) -> tuple[Value, Value]:
    return local.at(-2, S64).load(S64), local.at(-1, S64).load(S64)


def parallel_loops(
    thunks: Sequence[Thunk], strategy_of: Callable[[Node], Strategy], *, is_awake: bool = False
) -> dict[For, ParallelLoop | str]:
    """How each loop with independent trips runs in parallel, or why it does not. In a loop, workers stay awake."""
    found: dict[For, ParallelLoop | str] = {}
    for thunk in thunks:
        if isinstance(thunk, For) and thunk.independent:
            found[thunk] = _parallel_loop(thunk, thunk.independent, strategy_of, is_awake)
            if isinstance(found[thunk], ParallelLoop):
                inner = (x for x in walk(thunk.body) if isinstance(x, For) and x.independent)
                found |= dict.fromkeys(inner, "a loop around it has the threads")
                continue
        for sequence in sequences_in(thunk):
            found |= parallel_loops(sequence, strategy_of, is_awake=is_awake or not isinstance(thunk, Switch))
    return found


def _parallel_loop(
    loop: For, trips: IndependentTrips, strategy_of: Callable[[Node], Strategy], is_awake: bool
) -> ParallelLoop | str:
    cost = _cost_of(loop.body, strategy_of)
    if not is_worth_a_fork(loop.count * cost, is_awake=is_awake):
        return "they have too little work for another thread"
    blas = max((strategy_of(x.node).blas for x in walk(loop.body) if isinstance(x, Launch)), default=BlasUse.NONE)
    if blas is BlasUse.THREADED or _cost_of(loop.body, strategy_of, tuning.ENSEMBLE_ENOUGH_TILES) < cost / loop.count:
        return "its kernels keep more threads busy"
    offsets, nbytes = _private_offsets(loop, trips)
    if nbytes > tuning.PARALLEL_LOOP_MOST_BYTES:
        return "each thread would need too much memory"
    grain = min(int(tuning.LEAST_TASK_COST / cost), loop.count // 2)
    grain = max(grain, ceil_div(loop.count, tuning.PARALLEL_LOOP_MOST_TASKS))
    return ParallelLoop(loop, trips, grain, offsets, nbytes, blas)


def _cost_of(thunks: Sequence[Thunk], strategy_of: Callable[[Node], Strategy], threads: int = 1) -> float:
    """The time that they take, if each kernel may have so many threads."""
    cost = 1.0
    for thunk in thunks:
        match thunk:
            case Launch():
                phases = strategy_of(thunk.node).phases
                cost += len(slices_of(thunk)) + sum(x.cost / min(threads, x.tasks(threads)) for x in phases)
            case For(count, body) if count:
                cost += count * _cost_of(body, strategy_of, threads)
            case While():
                cost = math.inf
            case Switch(_, branches):
                cost += max(_cost_of(branch, strategy_of, threads) for branch in branches)
            case _:
                cost += sum(x.nbytes for x in slices_of(thunk)) / 32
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
    with k.when(k.here(PRED, 1, f"icmp ne {memory}, {callers.load_pointer(Slot.LOCAL).name}")):
        context.store_pointer(status, Slot.CANCEL)
        context.store_pointer(Pointer(k.root, _give_up(k.unit)), Slot.POLL)
    local.at(-2, S64).store(number * grain)
    local.at(-1, S64).store(k.min(number * grain + grain, trips))
    arguments = context, *map(block.load_pointer, range(1, 4))
    _unless_stopped(k, status, lambda: f"{block.load_pointer(_Word.FUNCTION).name}({', '.join(map(str, arguments))})")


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
    k.ret(k.constant(RunStatus.INTERRUPTED, S32))
    k.finish(returns="i32", attributes=COLD)
    return "@give_up"
