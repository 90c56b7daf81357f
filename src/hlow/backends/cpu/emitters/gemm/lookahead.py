"""Software prefetching: while the microkernel works on one block of the right operand, the next comes from memory.

A network's weights are each read once, so without this a GEMM of few rows waits for memory as long as it computes. The
block is some *runs* of bytes, evenly spaced. They are fetched a *burst* at a time, spread over the steps of all tiles,
since the processor tracks only a couple of dozen misses. The cursor lives in memory, to leave the registers free.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from hlow.backends.cpu import tuning
from hlow.buffers.alignment import ALIGNMENT
from hlow.indexing.rounding import ceil_div
from hlow.ir.dtypes import S64
from hlow.ir.records import NamedTuple
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value

_BURST_BYTES = tuning.GEMM_BURST_LINES * ALIGNMENT


class Runs(NamedTuple):
    number: int
    nbytes: int
    stride: int  # in bytes


class _Word(IntEnum):
    ADDRESS = 0
    BURSTS_LEFT = 1
    LEFT_IN_RUN = 2
    RUN_BURSTS = 3
    GAP = 4  # bytes, from the end of a run's last burst to the next run
    INTERVAL = 5  # steps between bursts


class Lookahead:
    nbytes = len(_Word) * S64.itemsize

    def __init__(self, cursor: Pointer) -> None:
        self.k, self.cursor = cursor.k, cursor

    def aim(self, start: Pointer, runs: Runs, is_wanted: Value, tile_steps: int) -> None:
        """`tile_steps` is how many steps the microkernel will take meanwhile."""
        run_bursts = ceil_div(runs.nbytes, _BURST_BYTES)
        self.cursor.store_pointer(start)
        self[_Word.BURSTS_LEFT] = self.k.select(is_wanted, self.k.constant(runs.number * run_bursts, S64), 0)
        self[_Word.LEFT_IN_RUN] = self[_Word.RUN_BURSTS] = run_bursts
        self[_Word.GAP] = runs.stride - run_bursts * _BURST_BYTES
        self[_Word.INTERVAL] = max(tile_steps // (runs.number * run_bursts), tuning.GEMM_LEAST_BURST_INTERVAL)

    @contextmanager
    def steps(self, count: Value) -> Iterator[Value]:
        """A tile's loop along K, with bursts among its steps."""
        k, interval = self.k, self[_Word.INTERVAL]
        with k.loop(0, count, interval) as first:
            with k.when((left := self[_Word.BURSTS_LEFT]) > 0):
                self[_Word.BURSTS_LEFT] = left - 1
                self._burst()
            with k.loop(first, k.min(first + interval, count)) as step:
                yield step

    def _burst(self) -> None:
        k, address, left = self.k, self.cursor.load_pointer(), self[_Word.LEFT_IN_RUN] - 1
        for offset in range(0, _BURST_BYTES, ALIGNMENT):
            address.at(offset).prefetch()
        self[_Word.LEFT_IN_RUN] = k.select(left > 0, left, self[_Word.RUN_BURSTS])
        self.cursor.store_pointer(address.at(k.select(left > 0, 0, self[_Word.GAP]) + _BURST_BYTES))

    def __getitem__(self, word: _Word) -> Value:
        return self.cursor.at(int(word), S64).load(S64)

    def __setitem__(self, word: _Word, value: Value | int) -> None:
        self.cursor.at(int(word), S64).store(self.k.as_value(value, S64))
