"""Ordering words as f64s, with vector minima: a merge sort on bitonic networks, and a partial selection sort."""

from __future__ import annotations

from functools import partial

import numpy as np

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.sort.algorithm import SortAlgorithm, SortStep
from hlow.backends.cpu.emitters.sort.bitonic import BitonicNetworks, lesser
from hlow.indexing.lines import Lines
from hlow.ir.dtypes import F64
from hlow.llvm import shuffles
from hlow.llvm.pointers import Pointer
from hlow.llvm.target import Target
from hlow.llvm.values import Value


class MergeSort(SortAlgorithm):
    name = "key sort"

    def __init__(self, lines: Lines, target: Target) -> None:
        self.networks = BitonicNetworks.fitting(target, lines.length)
        super().__init__(lines, self.networks.block)

    def passes(self, bits: range) -> int:
        return (self.blocks - 1).bit_length()

    def stages(self, bits: range) -> list[list[SortStep]]:
        passes = self.passes(bits)
        return [[SortStep(partial(self._sort, passes), (passes + 1) * tuning.BITONIC_PASS_COST)]]

    def _sort(self, passes: int, words: Pointer, start: Value, stop: Value) -> None:
        self.networks.sort_blocks(words, stop)
        if passes:
            with words.k.loop(0, passes) as level:
                self.networks.merge(self.array(words, level), self.array(words, level + 1), 1 << level, stop)


class Selection(SortAlgorithm):
    """For the first few of a short line, whose keys fit in one word: a pass with no branches finds each in turn."""

    name = "selection"

    def __init__(self, lines: Lines, target: Target, kept: int) -> None:
        super().__init__(lines, BitonicNetworks.fitting(target, lines.length).block)
        self.kept = kept

    def passes(self, bits: range) -> int:
        return 1

    def stages(self, bits: range) -> list[list[SortStep]]:
        cost = self.kept * (0.4 + 20 / self.length)
        return [[SortStep(self._select, cost, cost)]]

    def _select(self, words: Pointer, start: Value, stop: Value) -> None:
        k, block = words.k, self.block
        found = k.variable(k.constant(0, F64))
        with k.loop(0, self.kept) as place:
            previous, least = found.get(), k.variable(k.constant(np.inf, F64, block))
            with k.loop(0, self.blocks * block, block) as i:
                some = words.at(i, F64).load(F64, block)
                least.set(lesser(k.select(some > previous, some, np.inf), least.get()))
            (word,) = shuffles.reduce_lanes([least.get()], lambda x, y: [lesser(*x, *y)])
            found.set(word)
            self.array(words, 1).at(place, F64).store(word)
