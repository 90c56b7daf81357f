"""Autotuning: choosing among a library's algorithms by running them while compiling. In XLA: GemmAlgorithmPicker."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from hlow.backends.gpu.cuda.api import call
from hlow.backends.gpu.descriptions import ProblemDescription
from hlow.backends.gpu.runtime.driver import DeviceMemory, Driver, LibraryKernel
from hlow.backends.gpu.tuning import AUTOTUNE_RUNS
from hlow.indexing.rounding import ceil_div

_NAN, _SMALL = 0xFFFFFFFF, 0x3C003C00  # words that are so in every float type


def best_of(
    driver: Driver, description: ProblemDescription, candidates: Sequence[LibraryKernel]
) -> LibraryKernel | None:
    if description.activation:
        candidates = [x for x in candidates if _Trial(driver, description, x, _NAN).gives_nan()]
    if len(candidates) <= 1:
        return next(iter(candidates), None)
    return min(candidates, key=lambda x: _Trial(driver, description, x, _SMALL).milliseconds())


class _Trial:
    """A call that has run once, on memory of its own. All its operands are the same memory, filled with one word."""

    def __init__(self, driver: Driver, description: ProblemDescription, candidate: LibraryKernel, word: int) -> None:
        self.driver, self.work, self.dtype = driver, candidate.work, description.result.dtype
        *operands, result = [view.nbytes for view in description.arrays.values()]
        self.memory = [DeviceMemory(driver, nbytes) for nbytes in (max(operands), result, candidate.workspace_bytes)]
        given, *others = [memory.address for memory in self.memory]
        driver.fill(given, ceil_div(max(operands), 4), word)
        self.addresses = [given] * len(operands) + others
        self.work(self.addresses)

    def gives_nan(self) -> bool:
        """XLA's maximum keeps a NaN. A library's ReLU may make it zero, and none says which it does."""
        first = np.zeros(1, self.dtype.numpy)
        self.driver.download(first, self.addresses[-2])
        return bool(np.isnan(first[0]))

    def milliseconds(self) -> float:
        with ExitStack() as events:
            start, end = (call("cuEventCreate", 0) for _ in range(2))
            for event in (start, end):
                events.callback(call, "cuEventDestroy", event)
            call("cuEventRecord", start, self.driver.stream)
            for _ in range(AUTOTUNE_RUNS):
                self.work(self.addresses)
            call("cuEventRecord", end, self.driver.stream)
            self.driver.wait()
            return float(call("cuEventElapsedTime", start, end))
