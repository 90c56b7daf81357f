"""Inter-op parallelism: kernels that cannot fill the threads, and share no memory, go in one fork and one join.

In XLA: ThunkExecutor, which decides while the program runs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.kernels import KernelEmitter
from hlow.backends.cpu.emitters.strategy import is_worth_a_fork
from hlow.backends.cpu.runtime.abi import BlasUse
from hlow.buffers.thunks import Copy, Fill, Launch, Slice, Thunk, slices_of, written_by


def overlapped(thunks: Sequence[Thunk], kernels: KernelEmitter, *, is_awake: bool) -> Iterator[Thunk | list[Launch]]:
    """The thunks, with some in groups. A group waits for more members while other thunks can go ahead of it."""
    group: list[Launch] = []

    def release() -> Sequence[Thunk | list[Launch]]:
        members, costs = list(group), [kernels.strategy(each.node).phases[0].cost for each in group]
        group.clear()
        # As for one kernel, of which another thread would take half.
        return [members] if is_worth_a_fork(2 * (sum(costs) - max(costs, default=0)), is_awake=is_awake) else members

    for thunk in thunks:
        if len(group) == tuning.OVERLAP_MOST_KERNELS or any(_must_follow(thunk, each) for each in group):
            yield from release()
        if isinstance(thunk, Launch) and _leaves_threads_idle(thunk, kernels, is_awake):
            group.append(thunk)
        else:
            yield thunk
    yield from release()


def _leaves_threads_idle(launch: Launch, kernels: KernelEmitter, is_awake: bool) -> bool:
    strategy = kernels.strategy(launch.node)
    if len(strategy.phases) != 1 or strategy.blas is not BlasUse.NONE:
        return False
    (phase,) = strategy.phases
    busy = phase.tasks(kernels.threads) if phase.is_worth_a_fork(is_awake=is_awake) else 1
    return busy < kernels.threads and phase.cost >= tuning.LEAST_TASK_COST


def _must_follow(later: Thunk, earlier: Launch) -> bool:
    if not isinstance(later, Launch | Copy | Fill):
        return True
    return _any_overlap(_changed_by(earlier), slices_of(later)) or _any_overlap(_changed_by(later), slices_of(earlier))


def _changed_by(thunk: Thunk) -> list[Slice]:
    return [*written_by(thunk), thunk.workspace] if isinstance(thunk, Launch) else written_by(thunk)


def _any_overlap(xs: Sequence[Slice], ys: Sequence[Slice]) -> bool:
    """Values that are not live together share the arena's bytes, which orders their kernels too."""
    return any(
        x.space is y.space
        and x.number == y.number
        and max(x.offset, y.offset) < min(x.offset + x.nbytes, y.offset + y.nbytes)
        for x in xs
        for y in ys
    )
