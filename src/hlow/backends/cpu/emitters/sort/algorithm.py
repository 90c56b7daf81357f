"""The interface of an algorithm that sorts a line's words. See `by_keys` for the words."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from hlow.indexing.lines import Lines
from hlow.indexing.rounding import ceil_div
from hlow.ir.dtypes import U64
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


class SortStep(NamedTuple):
    """`emit` takes a line's words, and works on them from one block to another."""

    emit: Callable[[Pointer, Value, Value], None]
    cost: float  # cycles for each word
    own_cost: float = 0  # of those, outside outlined kernels


class SortAlgorithm:
    """Words come in blocks, and go back and forth between two arrays, which `table_bytes` follow.

    Threads share a line's `chunks`, of `chunk` blocks each.
    """

    name: str
    table_bytes = 0

    def __init__(self, lines: Lines, block: int, chunks: int = 1) -> None:
        self.length, self.block, self.blocks = lines.length, block, ceil_div(lines.length, block)
        self.chunk = ceil_div(self.blocks, chunks)
        self.chunks = ceil_div(self.blocks, self.chunk)

    def stages(self, bits: range) -> list[list[SortStep]]:
        """The steps that order words which differ in these bits, and are in order by the bits below.

        A stage may read what any chunk's earlier stages wrote. After the last, each chunk may read its own words.
        """
        raise NotImplementedError

    def passes(self, bits: range) -> int:
        """How often the words go from one array to the other."""
        raise NotImplementedError

    def array(self, words: Pointer, passes: Value | int) -> Pointer:
        """Where the words are after some passes."""
        return words.at((passes & 1) * (self.blocks * self.block), U64)
