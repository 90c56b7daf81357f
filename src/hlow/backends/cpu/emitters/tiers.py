"""Tiered optimisation: find the *cold* functions, whose share of the time is too small to repay optimising them.

LLVM compiles those at -O0, in about a third of the time, into code that is up to a few times slower. Most of a model's
functions are cold, since its time goes to the GEMM microkernels.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from hlow.analysis.cost_model import UNKNOWN_TRIPS
from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.strategy import Phase, Strategy
from hlow.buffers.thunks import For, Launch, Switch, Thunk, While, sequences_in, slices_of
from hlow.ir import Computation, Node, Op

Function = Phase | For | While  # a loop stands for the function that calls its kernels


def cold_functions(thunks: Sequence[Thunk], strategy_of: Callable[[Node], Strategy], cores: int) -> set[Function]:
    """A function must be cold wherever it is called."""
    regions = [_TimedRegion(thunks, (), tuning.COLD_ALLOWANCE)]
    cold, hot = set[Function](), set[Function]()
    while regions:
        region = regions.pop()
        region.survey(strategy_of, cores)
        regions += region.inner
        spent, budget = 0.0, region.allowance + tuning.COLD_SHARE * region.time
        for function, time in sorted(region.own_times.items(), key=lambda item: item[1]):
            spent += time
            (cold if spent <= budget else hot).add(function)
    return cold - hot


def tight_fusions(computation: Computation, runs: int = 1) -> set[Computation]:
    """Those of short loops that go round many times. They repay unrolling, however few their elements."""
    fusions = {node.attrs["calls"] for node in computation.nodes if node.op is Op.FUSION}
    is_tight = runs >= tuning.TIGHT_LOOP_LEAST_RUNS and sum(len(x.nodes) for x in fusions) <= tuning.TIGHT_LOOP_MOST_OPS
    found = fusions if is_tight else set()
    for node in computation.nodes:
        if node.op in (Op.LOOP, Op.SWITCH):
            trips = node.attrs.get("trip_count", 1)
            for callee in node.callees:
                found |= tight_fusions(callee, runs * (UNKNOWN_TRIPS if trips < 0 else trips))
    return found


class _TimedRegion:
    """Thunks that run a known number of times for each other. A `while` or a branch is judged against itself alone."""

    def __init__(self, thunks: Sequence[Thunk], loops: tuple[For | While, ...], allowance: float = 0) -> None:
        self.pending = [(thunk, 1, loops) for thunk in thunks]  # with its trips, and the loops around it
        self.allowance, self.time = allowance, 0.0
        self.own_times: dict[Function, float] = defaultdict(float)
        self.inner: list[_TimedRegion] = []

    def survey(self, strategy_of: Callable[[Node], Strategy], cores: int) -> None:
        while self.pending:
            thunk, trips, loops = self.pending.pop()
            loops = (*loops, thunk) if isinstance(thunk, For | While) else loops
            for loop in loops:
                arguments = tuning.KERNEL_ARGUMENT_COST * len(slices_of(thunk))
                self.own_times[loop] += trips * (tuning.KERNEL_CALL_COST + arguments)
            match thunk:
                case Launch():
                    self._add(strategy_of(thunk.node), trips, cores)
                case For(count, body):
                    self.pending += [(each, trips * count, loops) for each in body]
                case While(condition, _, body):
                    self.inner.append(_TimedRegion([*condition, *body], loops))
                case Switch():
                    self.inner += [_TimedRegion(branch, loops) for branch in sequences_in(thunk)]

    def _add(self, strategy: Strategy, trips: int, cores: int) -> None:
        for phase in strategy.phases:
            threads = min(cores, phase.tasks(cores))
            self.time += trips * phase.cost / threads
            for part in (phase, *phase.stages):
                self.own_times[part] += trips * (tuning.KERNEL_CALL_COST + part.cost * part.own_share / threads)
