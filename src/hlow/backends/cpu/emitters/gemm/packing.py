"""Packing: blocks of a GEMM's operands as the microkernel takes them, in place or copied into micro-panels."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.gemm import microkernel
from hlow.backends.cpu.emitters.gemm.blocking import Blocking
from hlow.backends.cpu.emitters.gemm.lookahead import Lookahead
from hlow.backends.cpu.emitters.gemm.spans import IndexSpan, each, shifted, vectors
from hlow.backends.cpu.emitters.strategy import Frame
from hlow.buffers.alignment import ALIGNMENT, aligned
from hlow.codegen.indices import lane_indices, value_of
from hlow.indexing import Index, Var
from hlow.indexing.rounding import power_above, round_up
from hlow.ir.dtypes import S64
from hlow.llvm import shuffles
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


class Workspace:
    """Where each thing is in a thread's own memory, in bytes.

    Strides are in words, and are padded so that the starts of lines do not all fall in the same cache sets.
    """

    def __init__(self, blocking: Blocking) -> None:
        b, itemsize = blocking, blocking.word.dtype.itemsize
        pad = ALIGNMENT // itemsize
        self.nbytes = 0
        self.line_stride = b.kc_words + pad
        self.tile_stride = b.kc_words * b.tile.rows + pad
        self.panel_stride = b.kc_words * b.tile.columns + pad
        self.sum_stride = round_up(b.nc, b.lanes) + pad
        self.step_offsets = self._take(S64.itemsize * b.kc_words)
        self.lookahead = self._take(Lookahead.nbytes) if b.looks_ahead else 0
        self.row_offsets = self._take(S64.itemsize * b.group)
        packs_right = b.panel_strides is None
        line_bytes = self.line_stride * itemsize
        self.left = self._take(b.group * line_bytes if b.packs_left else 0)
        self.columns = self._take(b.tile.columns * line_bytes if packs_right else 0)
        panels = b.nc // b.tile.columns if packs_right and not b.is_narrow else 0
        self.right = self._take(panels * self.panel_stride * itemsize)
        sum_rows = b.mc if b.revisits else b.group
        self.sums = self._take(0 if b.sums_in_place else sum_rows * self.sum_stride * itemsize)

    def _take(self, nbytes: int) -> int:
        start = self.nbytes + ALIGNMENT  # a line's copy may begin a vector early
        self.nbytes = start + aligned(nbytes)
        return start


class Packer:
    """Presents the operands of one batch, for one block of K."""

    def __init__(self, frame: Frame, blocking: Blocking, space: Workspace, batch: Index, depth: IndexSpan) -> None:
        self.frame, self.k, self.blocking, self.space = frame, frame.k, blocking, space
        self.batch, self.depth = batch, depth
        self.word, self.dtype = blocking.word, blocking.word.dtype
        self.steps = (depth.size + self.word.elements - 1) // self.word.elements
        self.multiple = blocking.lanes if blocking.is_narrow else self.word.elements  # steps that are taken at once
        # A stage of a pipeline may not touch the rows beside its own, as a vector across rows would.
        self.packs_across = blocking.left.runs_across_lines and not blocking.job.rows
        if blocking.packs_left:
            stride = blocking.tile.rows if self.packs_across else 1
            self.step_offsets = self._table(range(0, blocking.kc_words * stride, stride))
        else:
            self.step_offsets = self._offsets(blocking.left.step, depth, blocking.kc_words, space.step_offsets)

    def rows(self, span: IndexSpan) -> microkernel.Rows:
        """At most a group of rows."""
        b, space = self.blocking, self.space
        start = self.frame.local.at(space.left)
        if not b.packs_left:
            start = b.left.address(self.frame, self.batch, span.start, self.depth.start)
            offsets = self._offsets(b.left.line, span, b.group, space.row_offsets)
        elif self.packs_across:
            first = self._pack_across_rows(span.start, start)
            offsets = self._table(i // b.tile.rows * space.tile_stride + i % b.tile.rows for i in range(b.group))
            offsets = shifted(offsets, span.start - first, S64)
        else:
            with each(self.k, span.size) as i:
                line = shifted(start, i * space.line_stride, self.dtype)
                b.left.copy_line(self.frame, self.batch, span.start + i, self.depth, line, self.multiple)
            offsets = self._table(i * space.line_stride for i in range(b.group))
        next_tile = 0 if b.packs_left else b.tile.rows * b.left.line_distance
        return microkernel.Rows(start, offsets, span.size, self.step_offsets, self.steps, next_tile)

    def _offsets(self, var: Var, span: IndexSpan, most: int, table_offset: int) -> Pointer:
        """How far each of the left operand's rows, or steps, is from the first of a span."""
        left = self.blocking.left
        if (stride := left.stride(var)) is not None:
            return self._table(i * stride for i in range(most))
        table = self.frame.local.at(table_offset)
        with each(self.k, span.size) as i:
            offset = left.offset_along(var, span.start + i) - left.offset_along(var, span.start)
            shifted(table, i, S64).store(value_of(self.k, offset, S64))
        return table

    def _table(self, offsets: Iterable[int]) -> Pointer:
        return Pointer.table(self.k, np.fromiter(offsets, np.int64).tobytes())

    def _pack_across_rows(self, top: Index, packed: Pointer) -> Index:
        """Pack a group as [tile, step, row]. Returns its first row: the last group moves up, so as to be whole."""
        b, height = self.blocking, self.blocking.tile.rows
        lanes = min(b.group, b.left.lines)
        first = top.clamp(0, b.left.lines - lanes)
        with each(self.k, self.steps) as step:
            rows, at = first + lane_indices(lanes)[0], self.depth.start + step * self.word.elements
            words = b.left.words(self.frame, self.batch, rows, at).splat(lanes)
            for tile, row in enumerate(range(0, lanes, height)):
                # One whole vector is quicker to store than its pieces; the next step overwrites the excess.
                part = shuffles.part(words, row, min(height, lanes - row))
                whole = shuffles.widened(part, power_above(part.lanes))
                shifted(packed, step * height, self.dtype).at(tile * self.space.tile_stride, self.dtype).store(whole)
        return first

    def panels(self, span: IndexSpan) -> microkernel.MicroPanels:
        """At most NC columns. The number of micro-panels counts only the whole ones."""
        b, width = self.blocking, self.blocking.tile.columns
        if b.panel_strides:
            start = b.right.address(self.frame, self.batch, span.start, self.depth.start)
            return microkernel.MicroPanels(start, *b.panel_strides, span.size // width)
        if b.is_narrow:
            return microkernel.MicroPanels(self._copy_columns(span.start), 1, self.space.line_stride, Index.of(width))
        packed = self.frame.local.at(self.space.right)
        pack = self._pack_across_columns if b.right.runs_across_lines else self._pack_along_columns
        pack(span, packed)
        return microkernel.MicroPanels(packed, width, self.space.panel_stride, span.size // width)

    def _pack_across_columns(self, span: IndexSpan, packed: Pointer) -> None:
        b, width = self.blocking, self.blocking.tile.columns
        with each(self.k, self.steps) as step:
            for along, columns, lanes in vectors(self.k, span, width, b.right.lines):
                at = self.depth.start + step * self.word.elements
                if b.right.is_view:
                    ahead = at + tuning.GEMM_PREFETCH_STEPS
                    b.right.address(self.frame, self.batch, span.start + along, ahead).prefetch()
                words = b.right.words(self.frame, self.batch, columns, at)
                to = shifted(packed, step * width + along // width * self.space.panel_stride, self.dtype)
                to.store(_zero_filled(words.splat(lanes), width))

    def _pack_along_columns(self, span: IndexSpan, packed: Pointer) -> None:
        space, width = self.space, self.blocking.tile.columns
        with each(self.k, (span.size + width - 1) // width) as panel:
            lines = self._copy_columns(span.start + panel * width)
            to = shifted(packed, panel * space.panel_stride, self.dtype)
            microkernel.transpose(self.k, self.dtype, lines, space.line_stride, self.steps, to, width)

    def _copy_columns(self, first: Index) -> Pointer:
        """A tile's columns, each as a line. The last is repeated."""
        right, lines = self.blocking.right, self.frame.local.at(self.space.columns)
        with each(self.k, self.blocking.tile.columns) as i:
            column, line = (first + i).clamp(0, right.lines - 1), shifted(lines, i * self.space.line_stride, self.dtype)
            right.copy_line(self.frame, self.batch, column, self.depth, line, self.multiple)
        return lines


def _zero_filled(x: Value, lanes: int) -> Value:
    """`x` in the first lanes of a longer vector. Stray bits in the others could be subnormals, which are slow."""
    zero = x.kernel.constant(0, x.dtype, x.lanes)
    return shuffles.shuffle(x, zero, [min(lane, x.lanes) for lane in range(lanes)])
