"""When a generic program is specialised: once the loss shows, or would have paid for a share of the compile."""

from __future__ import annotations

import time

from hlow.backends.cpu import tuning
from hlow.backends.cpu.runtime.abi import CpuProgram
from hlow.llvm.structs import Field, Struct


class Losses(Struct):
    total = Field()  # that the calls of all generic programs have lost. Threads may miss each other's additions


LOSSES = Losses.singleton()


class Reviews:
    """One generic program's. Its own loss may be too small to show, among many others that together do."""

    def __init__(self, program: CpuProgram) -> None:
        self._calls_allowed = program.generic_calls
        self._interval = max(tuning.GENERIC_FEW_CALLS, tuning.GENERIC_LOSS_PER_REVIEW // program.generic_loss)
        self._time, self._total = time.perf_counter(), LOSSES.total

    def calls_to_next(self) -> int:
        calls = min(self._interval, self._calls_allowed)
        self._calls_allowed -= calls
        return calls

    def is_due(self) -> bool:
        then, before = self._time, self._total
        self._time, self._total = time.perf_counter(), LOSSES.total
        seconds = (self._total - before) / tuning.COST_PER_SECOND
        return not self._calls_allowed or bool(seconds > tuning.GENERIC_VISIBLE_SHARE * (self._time - then))
