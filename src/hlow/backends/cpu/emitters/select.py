"""Emitter selection: a fusion's hero picks its emitter."""

from __future__ import annotations

from hlow.analysis.heroes import hero_of, long_reduction_of
from hlow.backends.cpu.emitters import convolution, dot, library_calls, scan, scatter, select_and_scatter, sort, top_k
from hlow.backends.cpu.emitters.loops.elementwise import loop_strategy
from hlow.backends.cpu.emitters.loops.reduction import Reduction
from hlow.backends.cpu.emitters.strategy import Job, Strategy
from hlow.ir import Op

_BY_HERO = {
    Op.DYNAMIC_UPDATE_SLICE: loop_strategy,
    Op.SCATTER: scatter.strategy,
    Op.SELECT_AND_SCATTER: select_and_scatter.strategy,
    Op.SORT: sort.strategy,
    Op.TOPK: top_k.strategy,
    Op.CUMULATIVE: scan.strategy,
    Op.DOT: dot.strategy,
    Op.CONVOLUTION: convolution.strategy,
    Op.LIBRARY_CALL: library_calls.strategy,
}


def strategy_for(job: Job) -> Strategy:
    if hero := hero_of(job.fusion):
        return _BY_HERO[hero.op](job, hero)
    reduction = long_reduction_of(job.fusion)
    return Reduction(job, reduction).strategy() if reduction else loop_strategy(job)
