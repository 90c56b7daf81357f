"""Emitter selection: a fusion's hero picks its emitter."""

from __future__ import annotations

from hlow.backends.cpu.emitters import (
    convolution,
    dot,
    library_calls,
    loops,
    scan,
    scatter,
    select_and_scatter,
    sort,
    top_k,
)
from hlow.backends.cpu.emitters.strategy import Job, Strategy
from hlow.ir import Op

_EMITTERS = {
    None: loops.strategy,
    Op.DYNAMIC_UPDATE_SLICE: loops.strategy,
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
    return _EMITTERS[job.hero.op if job.hero else None](job)
