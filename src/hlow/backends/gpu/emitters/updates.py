"""A scatter's updates, numbered so that it is plain which of them can collide."""

from __future__ import annotations

import math
from typing import NamedTuple

from hlow.backends.gpu.emitters.strategy import Frame
from hlow.codegen.associative import Values
from hlow.codegen.scatter import Scatter
from hlow.indexing import ZERO, Index, MultiIndex, delinearize, linearize
from hlow.ir import Node
from hlow.llvm.values import Value


class Update(NamedTuple):
    is_inside: Value  # if not, it is dropped
    offset: Index  # where it goes, if it is inside
    source: MultiIndex  # where it is


class Updates(Scatter):
    """As [lines, length, width]. Only those that differ in nothing but the middle index can collide."""

    def __init__(self, hero: Node) -> None:
        super().__init__(hero)
        indexed = self.attrs["scatter_dims_to_operand_dims"]
        self.sizes = self.batch_sizes + self.window_sizes
        self.overlapping = tuple(n if d in indexed else 1 for d, n in zip(self.spanned, self.window_sizes))
        self.separate = tuple(n // m for n, m in zip(self.window_sizes, self.overlapping))
        self.count, self.width = math.prod(self.sizes), math.prod(self.separate)
        self.lines = math.prod(self.batch_sizes[: self.independent_axes])
        self.length = self.count // self.width // self.lines

    @property
    def may_collide(self) -> bool:
        return self.lines < math.prod(self.batch_sizes)

    def numbered(self, frame: Frame, number: Index) -> Update:
        """Counting through each window in turn."""
        at, rank = delinearize(number, self.sizes), len(self.batch_sizes)
        return self._located(frame, at[:rank], at[rank:])

    def at(self, frame: Frame, line: Index, i: Index, column: Index) -> Update:
        at, rank = delinearize(line * self.length + i, self.batch_sizes + self.overlapping), len(self.batch_sizes)
        within = tuple(x + y for x, y in zip(at[rank:], delinearize(column, self.separate)))
        return self._located(frame, at[:rank], within)

    def column_offset(self, column: Index) -> Index:
        """How much further on an update goes than the one in column 0."""
        _, destination = self.element_indices((ZERO,) * len(self.batch_sizes), delinearize(column, self.separate), {})
        return linearize(destination, self.dims)

    def _located(self, frame: Frame, batch: MultiIndex, within: MultiIndex) -> Update:
        starts, is_inside = self.starts(frame.element, batch)
        source, destination = self.element_indices(batch, within, starts)
        return Update(is_inside, linearize(destination, self.dims), source)

    def values(self, frame: Frame, update: Update) -> Values:
        return [frame.element(x, update.source) for x in self.updates]

    def combine(self, frame: Frame, old: Values, new: Values) -> Values:
        return frame.element.call(self.combiner, [*old, *new])


def load_outputs(frame: Frame, offset: Index) -> Values:
    return [output.load(offset) for output in frame.outputs]


def store_outputs(frame: Frame, offset: Index, values: Values) -> None:
    for output, value in zip(frame.outputs, values):
        output.store(offset, value)
