"""Convolutions: an implicit GEMM (im2col with no copy), or direct loops for thin ones. In XLA: ConvolutionThunk."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hlow.analysis.matmuls import Convolution
from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.gemm.driver import gemm_strategy
from hlow.backends.cpu.emitters.gemm.epilogue import store_line
from hlow.backends.cpu.emitters.gemm.spans import IndexSpan, blocks, each, even_block, shifted
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase, Strategy
from hlow.codegen.convert import convert
from hlow.codegen.indices import between, holds, lane_indices, value_of
from hlow.indexing import MultiIndex, delinearize
from hlow.indexing.maps import Bound
from hlow.indexing.rounding import ceil_div, power_below
from hlow.ir import Node
from hlow.llvm.builder import Variable
from hlow.llvm.values import Value


def strategy(job: Job, hero: Node) -> Strategy:
    conv = Convolution(hero)
    if not conv.is_thin:
        return gemm_strategy(job, conv)
    direct = _Direct(conv, job.target.lanes(conv.accumulator))
    phase = Phase(direct.emit, math.prod(direct.grid), 2 * conv.depth * direct.span / direct.lanes)
    return Strategy("direct convolution", [phase], local_bytes=2 * direct.span * conv.accumulator.itemsize)


class _Direct:
    """Vectors run along the result's last axis, and a unit is a span of that.

    Sums are made a chunk at a time. The last chunk overlaps the one before, and so does the last vector of each.
    """

    def __init__(self, conv: Convolution, lanes: int) -> None:
        self.conv, self.dtype = conv, conv.accumulator
        *outer, self.length = conv.node.dims
        self.lanes = min(lanes, power_below(self.length))
        chunk = even_block(self.length, tuning.CONVOLUTION_ACCUMULATORS * lanes, lanes)
        self.chunk = min(chunk, self.length)
        self.span = even_block(self.length, tuning.CONVOLUTION_LONGEST_SPAN, chunk)
        self.vectors = list(_covering(self.chunk, self.lanes))
        self.grid = (*outer, ceil_div(self.length, self.span))

    def emit(self, frame: Frame) -> None:
        k, dtype, sums = frame.k, self.dtype, frame.local.at(self.chunk, self.dtype)
        with between(k, frame.begin, frame.end, math.prod(self.grid)) as unit:
            *outer, number = delinearize(unit, self.grid)
            for index in outer:
                value_of(k, index)  # or it would be worked out again for each tap, behind the test for padding
            span = IndexSpan.whole(self.length).block(number, self.span)
            with blocks(k, span, self.chunk) as chunk:
                first = chunk.start.clamp(0, self.length - self.chunk)
                totals = {
                    (*outer, first + start + lane_indices(lanes)[0]): k.variable(k.constant(0, dtype, lanes))
                    for start, lanes in self.vectors
                }
                self._add_taps(frame, totals, (), self.conv.depth)
                for (start, _), total in zip(self.vectors, totals.values()):
                    shifted(sums, first + start - span.start, dtype).store(total.get())
            store_line(frame, self.conv.node, sums, span, self.length, lambda last: (*outer, last))

    def _add_taps(self, frame: Frame, totals: dict[MultiIndex, Variable], taps: MultiIndex, terms: int) -> None:
        """Loop over the kernel's summed axes that `taps` does not yet have, which make so many terms."""
        k, conv = frame.k, self.conv
        if len(taps) == len(conv.contracting_axes):
            self._add_term(frame, totals, taps)
            return
        size = conv.kernel.dims[conv.contracting_axes[len(taps)]]
        if terms <= tuning.CONVOLUTION_LONG_SUM or size == 1:
            with each(k, size) as i:
                self._add_taps(frame, totals, (*taps, i), terms // size)
            return
        with blocks(k, IndexSpan.whole(size), max(1, tuning.CONVOLUTION_LONG_SUM * size // terms)) as block:
            partial = {at: k.variable(k.constant(0, self.dtype, total.lanes)) for at, total in totals.items()}
            with each(k, block.size) as i:
                self._add_taps(frame, partial, (*taps, block.start + i), terms // size)
            for at, total in totals.items():
                total.set(total.get() + partial[at].get())

    def _add_term(self, frame: Frame, totals: dict[MultiIndex, Variable], taps: MultiIndex) -> None:
        k, conv, axes = frame.k, self.conv, self.conv.axes
        terms = [(total, *conv.term(at, taps)) for at, total in totals.items()]

        def add(total: Variable, tap: MultiIndex, x: Value) -> None:
            weight = convert(frame.element(conv.kernel, tap), self.dtype)
            total.set(k.multiply_add(convert(x, self.dtype), weight, total.get()))

        # Where there are holes or padding the vectors run along features, so one test serves them all.
        window, place = dict(zip(axes.input_spatial, conv.node.attrs["window"])), terms[0][2]
        gaps = [window[d].base_dilation if d in window else 1 for d in range(len(place))]
        padded = [d for d, w in window.items() if w.low > 0 or w.high > 0]
        inside = [Bound(place[d], 0, (conv.input.dims[d] - 1) * gaps[d]) for d in padded]
        with k.when(holds(k, inside)), k.when(holds(k, [Bound(place[d] % gaps[d], 0, 0) for d in window])):
            for total, tap, source in terms:
                add(total, tap, frame.element(conv.input, tuple(x // gap for x, gap in zip(source, gaps))))
        if padded:
            with k.otherwise():  # zero times an infinity is NaN
                for total, tap, _ in terms:
                    add(total, tap, k.constant(0, self.dtype))


def _covering(length: int, lanes: int) -> Iterator[tuple[int, int]]:
    """The start and width of a few wide vectors. Any width but a power of two makes slow code."""
    start, registers = 0, ceil_div(length, lanes)
    while start < length:
        width = lanes * power_below(min(registers, length // lanes))
        yield min(start, length - width), width
        start, registers = start + width, registers - width // lanes
