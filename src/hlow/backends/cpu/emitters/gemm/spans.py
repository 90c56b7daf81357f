"""Ranges of an axis, and loops over them. They are symbolic, so a loop or a test that is not needed vanishes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.codegen.indices import as_index, holds, lane_indices, value_of
from hlow.indexing import ZERO, Index
from hlow.indexing.maps import Bound
from hlow.indexing.rounding import ceil_div
from hlow.ir import DType
from hlow.ir.records import NamedTuple
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


class IndexSpan(NamedTuple):
    """Never empty."""

    start: Index
    size: Index

    @staticmethod
    def whole(size: int) -> IndexSpan:
        return IndexSpan(ZERO, Index.of(size))

    def block(self, number: Index, size: int) -> IndexSpan:
        """One of the blocks that this is cut into; the last may be short."""
        return IndexSpan(self.start + number * size, (self.size - number * size).clamp(1, size))


def even_block(total: int, most: int, multiple: int) -> int:
    """The least size that cuts `total` into as few blocks as `most` does."""
    blocks = ceil_div(total, max(most // multiple, 1) * multiple)
    return ceil_div(total, blocks * multiple) * multiple


@contextmanager
def each(k: Kernel, count: Index | int) -> Iterator[Index]:
    """Count from 0."""
    count = Index.of(count)
    if count.low == count.high == 1:
        yield ZERO
    elif count.high <= 1:  # loads would be hoisted from a loop with a constant counter, even if it never ran
        with k.when(is_positive(k, count)):
            yield ZERO
    else:
        with k.loop(0, value_of(k, count) if count.terms else count.offset) as i:
            yield as_index(i, 0, count.high - 1)


@contextmanager
def blocks(k: Kernel, span: IndexSpan, size: int) -> Iterator[IndexSpan]:
    with each(k, (span.size + size - 1) // size) as number:
        yield span.block(number, size)


def vectors(k: Kernel, span: IndexSpan, lanes: int, total: int) -> Iterator[tuple[Index, Index, int]]:
    """Loop over a span that starts at a multiple of `lanes`, and stops at another or at `total`.

    Gives how far along it is, each lane's index and how many lanes there are: for whole vectors, then for a tail.
    """
    whole, tail = divmod(total, lanes)
    if whole:
        with each(k, span.size // lanes) as vector:
            yield vector * lanes, span.start + vector * lanes + lane_indices(lanes)[0], lanes
    if tail:
        with k.when(is_positive(k, span.size % lanes)):
            yield span.size // lanes * lanes, lane_indices(tail)[0] + whole * lanes, tail


def is_positive(k: Kernel, index: Index) -> Value:
    return holds(k, [Bound(index, 1, max(index.high, 1))])


def shifted(pointer: Pointer, offset: Index | int, dtype: DType) -> Pointer:
    """An address plus a number of elements."""
    offset = Index.of(offset)
    return pointer.at(value_of(pointer.k, offset) if offset.terms else offset.offset, dtype)
