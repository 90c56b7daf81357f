"""Blocked LU with partial pivoting of real square matrices: its phases, and their memory. In LAPACK: getrf.

A *panel* of columns is factored, and then updates all the columns to its right. While one thread looks ahead and
factors the next panel, the others finish that update.
"""

from __future__ import annotations

from functools import partial

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.library_calls import lanes
from hlow.backends.cpu.emitters.library_calls.lanes import Int
from hlow.backends.cpu.emitters.library_calls.lu_panels import Factors, panel_stride, strip_width
from hlow.backends.cpu.emitters.strategy import Frame, Phase, Strategy
from hlow.buffers.alignment import aligned
from hlow.indexing.rounding import ceil_div, round_up
from hlow.ir import Node
from hlow.ir.dtypes import S32, S64
from hlow.ir.library_calls import LibraryCall
from hlow.llvm.pointers import Pointer
from hlow.llvm.target import Target

_UNIT_COLUMNS = 4 * tuning.GEMM_USUAL_MR
_ALIASING_BYTES = 512  # columns that are a multiple of this apart fall in the same few cache sets


def strategy(hero: Node, call: LibraryCall, target: Target) -> Strategy:
    lu = _Lu(hero, call, target)
    n, per_vector = lu.n, 1 / target.lanes(call.dtype)
    if call.batch > 1 or n < tuning.LU_WORTH_SHARING:
        phase = Phase(lu.emit_items, call.batch, n * n * (n / 2 * per_vector + 4), own_share=0)
        return Strategy("blocked lu", [phase], local_bytes=lu.scratch_bytes)
    phases = []
    for first in range(0, n, lu.panel):
        units = 1 + ceil_div(max(n - first - lu.panel, 0), _UNIT_COLUMNS)
        cost = _UNIT_COLUMNS * (n - first + lu.panel) * lu.panel * per_vector
        phases.append(Phase(partial(lu.emit_step, first, units), units, cost, own_share=0))
    phases.append(Phase(lu.emit_finish, n, n, own_share=0))
    return Strategy("blocked lu", phases, shared_bytes=lu.scratch_bytes)


class _Lu:
    """Scratch memory holds two packed panels; and the matrix, unless its columns need no padding."""

    def __init__(self, hero: Node, call: LibraryCall, target: Target) -> None:
        self.hero, self.batch, self.dtype, self.n = hero, call.batch, call.dtype, call.sizes["n"]
        strip, itemsize = strip_width(self.dtype, target), self.dtype.itemsize
        rows = round_up(self.n, strip)
        self.stride = rows + (strip if rows * itemsize % _ALIASING_BYTES == 0 else 0)
        self.panel = round_up(min(max(self.n // tuning.LU_PANELS, 32), tuning.LU_WIDEST_PANEL), strip)
        self.packed_bytes = aligned(rows // strip * panel_stride(self.dtype, target) * itemsize)
        self.is_in_result = self.stride == self.n
        self.scratch_bytes = 2 * self.packed_bytes + (0 if self.is_in_result else self.n * self.stride * itemsize)

    def emit_items(self, frame: Frame) -> None:
        k = frame.k
        for item in lanes.units(frame, self.batch):
            factors = self.factors(frame, frame.local, item, 0)
            self.start(frame, factors, item, 0, self.n)
            with k.loop(0, self.n, self.panel) as first:
                factors.call(Factors.factor_panel, first, self.panel, frame.outputs[2].pointer.at(item, S32))
                factors.call(Factors.update, first, self.panel, first + self.panel, self.n)
            self.finish(frame, factors, item, 0, self.n)

    def emit_step(self, first: int, units: int, frame: Frame) -> None:
        """Bring the columns from `first` on up to date. The first unit has a panel of them, and then factors it."""
        k = frame.k
        old, new = (self.factors(frame, frame.shared, 0, (first // self.panel + i) % 2) for i in (1, 0))
        for number in lanes.units(frame, units):
            unit = k.as_value(number, S64)
            end = unit * _UNIT_COLUMNS + (first + self.panel)
            columns = k.select(unit.eq(0), first, end - _UNIT_COLUMNS), k.min(end, self.n)
            if first:
                old.call(Factors.update, first - self.panel, self.panel, *columns)
            else:
                self.start(frame, new, 0, *columns)
            with k.when(unit.eq(0)):
                new.call(Factors.factor_panel, first, self.panel, frame.outputs[2].pointer)

    def emit_finish(self, frame: Frame) -> None:
        self.finish(frame, self.factors(frame, frame.shared, 0, 0), 0, frame.begin, frame.end)

    def factors(self, frame: Frame, scratch: Pointer, item: Int, packed: int) -> Factors:
        result, pivots, _ = (x.pointer.at(item * (x.shape.nbytes // self.batch)) for x in frame.outputs)
        a = result if self.is_in_result else scratch.at(2 * self.packed_bytes)
        n, stride = (frame.k.constant(size, S64) for size in (self.n, self.stride))
        return Factors(self.dtype, a, n, stride, scratch.at(packed * self.packed_bytes), pivots)

    def start(self, frame: Frame, factors: Factors, item: Int, begin: Int, end: Int) -> None:
        given = lanes.operand_buffers(frame, self.hero)[0].pointer.at(item * self.n**2, self.dtype)
        for j in lanes.loop(frame.k, begin, end):
            column, nbytes = factors.at(0, j), self.n * self.dtype.itemsize
            column.copy_from(given.at(j * self.n, self.dtype), nbytes)
            column.at(nbytes).zero(self.stride * self.dtype.itemsize - nbytes)

    def finish(self, frame: Frame, factors: Factors, item: Int, begin: Int, end: Int) -> None:
        result = frame.outputs[0].pointer.at(item * self.n**2, self.dtype)
        for j in lanes.loop(frame.k, begin, end):
            factors.call(Factors.swap_later_rows, j)
            if not self.is_in_result:
                result.at(j * self.n, self.dtype).copy_from(factors.at(0, j), self.n * self.dtype.itemsize)
