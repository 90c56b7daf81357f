"""Emitter selection: a fusion's hero picks its emitter."""

from __future__ import annotations

import importlib

from hlow.analysis.heroes import hero_of, long_reduction_of
from hlow.backends.cpu.emitters.loops.elementwise import loop_strategy
from hlow.backends.cpu.emitters.loops.reduction import Reduction
from hlow.backends.cpu.emitters.strategy import Job, Strategy
from hlow.ir import Op

# The module with each one's `strategy`. Importing them all would take as long as a small compile.
_BY_HERO = {
    Op.SCATTER: "scatter",
    Op.SELECT_AND_SCATTER: "select_and_scatter",
    Op.SORT: "sort",
    Op.TOPK: "top_k",
    Op.CUMULATIVE: "scan",
    Op.DOT: "dot",
    Op.RAGGED_DOT: "ragged_dot",
    Op.CONVOLUTION: "convolution",
    Op.LIBRARY_CALL: "library_calls",
}


def strategy_for(job: Job) -> Strategy:
    hero = hero_of(job.fusion)
    if hero and hero.op in _BY_HERO:
        strategy: Strategy = importlib.import_module(f"{__package__}.{_BY_HERO[hero.op]}").strategy(job, hero)
        return strategy
    reduction = None if hero else long_reduction_of(job.fusion)
    return Reduction(job, reduction).strategy() if reduction else loop_strategy(job, hero)
