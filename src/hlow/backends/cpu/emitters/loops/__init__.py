"""Loop emitters: elementwise work, transposes, reductions and updates in place, vectorised by hlow and not by LLVM."""

from __future__ import annotations

from hlow.analysis.heroes import long_reduction_of
from hlow.backends.cpu.emitters.loops.elementwise import loop_strategy
from hlow.backends.cpu.emitters.loops.reduction import reduction_strategy
from hlow.backends.cpu.emitters.strategy import Job, Strategy


def strategy(job: Job) -> Strategy:
    reduction = None if job.hero else long_reduction_of(job.fusion)
    return reduction_strategy(job, reduction) if reduction else loop_strategy(job)
