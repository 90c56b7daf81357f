"""An operand of a GEMM: its strides in memory, and how its elements are read through fused producers."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from hlow.analysis.matmuls import MatMul
from hlow.backends.cpu.emitters.gemm.lookahead import Runs
from hlow.backends.cpu.emitters.gemm.microkernel import Word
from hlow.backends.cpu.emitters.gemm.spans import IndexSpan, blocks, is_positive, shifted
from hlow.backends.cpu.emitters.strategy import Frame
from hlow.codegen.convert import convert
from hlow.codegen.indices import lane_indices
from hlow.indexing import ZERO, Index, MultiIndex, Var, linearize, maps
from hlow.indexing.rounding import ceil_div, power_below
from hlow.ir import Node, Op
from hlow.ir.dtypes import S32, U16
from hlow.ir.graph import post_order
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value

IndexMap = Callable[[Index, Index, Index], MultiIndex]


class Operand:
    """A batch of matrices whose lines, the rows of a left operand or the columns of a right one, are summed along."""

    def __init__(self, matmul: MatMul, word: Word, *, is_left: bool) -> None:
        self.matmul, self.word = matmul, word
        self.node = matmul.node.operands[0 if is_left else 1]
        self.index: IndexMap = matmul.left if is_left else matmul.right
        self.lines = matmul.rows if is_left else matmul.columns
        self.batch, self.line, self.step = (Var(0, n - 1) for n in (matmul.batches, self.lines, matmul.depth))
        reads = list(_reads(self.node, self.index(self.batch.index, self.line.index, self.step.index)))
        # For each array that is read, its size and the distances to the next line and the next step.
        apart = [(x.shape.size, _distance(at, self.line), _distance(at, self.step)) for x, at in reads]
        _, self.line_distance, self.step_distance = max(apart, default=(0, 0, 1))
        self.cost = sum(x.op.row.cost for x in post_order([self.node]))  # of its producers, for each element
        source, is_converted = self.node, False
        while source.op is Op.CONVERT or (source.op in maps.MOVES and source.op is not Op.GATHER):
            source, is_converted = source.operands[0], is_converted or source.op is Op.CONVERT
        self.stored = source if source.op is Op.PARAMETER else None  # the array that it is, but for its type and order
        self.is_view = self.stored is not None and not is_converted
        self._stored_offset = reads[0][1] if self.stored else ZERO
        # Within the array that it is a view of, if the microkernel can take its words from there.
        self.offset = (
            self._stored_offset if self.is_view and source.dtype is word.dtype and word.elements == 1 else None
        )

    @property
    def runs_across_lines(self) -> bool:
        """Whether vectors are better read across lines than along them."""
        return self.line_distance == 1 and self.step_distance != 1

    @property
    def is_separable(self) -> bool:
        """Whether each element is in memory, at an offset that is a sum of one for its line and one for its step."""
        if self.offset is None:
            return False
        return all(len(x.variables) == 1 or x.variables.isdisjoint([self.line, self.step]) for x in self.offset.terms)

    def has_vectors_of_steps(self, lanes: int) -> bool:
        """Whether each line is whole vectors in memory."""
        vector, lane = Var(0, (self.matmul.depth - 1) // lanes), Var(0, lanes - 1)
        if not self.is_separable or self.matmul.depth % lanes:
            return False
        return self.offset_along(self.step, vector.index * lanes + lane.index).stride(lane) == 1

    def stride(self, var: Var) -> int | None:
        """Of lines or of steps, if they are in memory at even distances."""
        return None if self.offset is None else self.offset.stride(var)

    def panel_strides(self, width: int) -> tuple[int, int] | None:
        """The strides of steps and of micro-panels, if each step of `width` lines is a vector in memory."""
        if self.offset is None:
            return None
        step_stride, panel_stride, lane_stride = self._strides_in_panels(width)
        if step_stride is None or panel_stride is None or (lane_stride != 1 and self.lines > 1):
            return None
        return step_stride, panel_stride

    def runs(self, lines: int, steps: int, width: int) -> Runs | None:
        """How a block of this size lies in the `stored` array, if that is simple. `width` is a micro-panel's."""
        if self.stored is None:
            return None
        step, across, along = self._strides_in_panels(width)
        itemsize, panels = self.stored.dtype.itemsize, ceil_div(lines, width)
        if step is None or across is None or along is None:
            return None
        if along == 1 and across == width:
            return Runs(steps, lines * itemsize, step * itemsize)
        if along == 1 and step == width:
            return Runs(panels, steps * width * itemsize, across * itemsize)
        return Runs(lines, steps * itemsize, along * itemsize) if step == 1 and across == along * width else None

    def _strides_in_panels(self, width: int) -> list[int | None]:
        """In the `stored` array, those of a step, of a micro-panel, and of a line within one. None if it varies."""
        panel, lane = Var(0, (self.lines - 1) // width), Var(0, min(width, self.lines) - 1)
        offset = self._stored_offset.substitute({self.line: panel.index * width + lane.index})
        return [offset.stride(var) for var in (self.step, panel, lane)]

    def offset_along(self, var: Var, index: Index) -> Index:
        """The part of a separable operand's offset that comes from its line, or from its step."""
        assert self.offset is not None
        part, _ = self.offset.partition(lambda atom: var in atom.variables)
        return Index.of(part.evaluate({var: index}))

    def address(self, frame: Frame, batch: Index, line: Index, step: Index) -> Pointer:
        """Where an element is in the `stored` array."""
        node, at = self.node, self.index(batch, line, step)
        while node.op is not Op.PARAMETER:
            node, at = node.operands[0], at if node.op is Op.CONVERT else maps.moved(node, at, frame.element.lookup)
        buffer = frame.inputs[int(node.attrs["number"])]
        return buffer.address(buffer.offset_of(at))

    def elements(self, frame: Frame, batch: Index, line: Index, step: Index) -> Value:
        return convert(frame.element(self.node, self.index(batch, line, step)), self.word.element)

    def words(self, frame: Frame, batch: Index, lines: Index, step: Index) -> Value:
        """The word that starts at a step, of each lane's line."""
        k, depth = frame.k, self.matmul.depth
        first = self.elements(frame, batch, lines, step)
        if self.word.elements == 1:
            return first
        second = self.elements(frame, batch, lines, (step + 1).clamp(0, depth - 1))
        second = k.select(is_positive(k, depth - 1 - step), second, 0)
        return first.bitcast(U16).cast(S32) | (second.cast(S32) << 16)

    def copy_line(
        self, frame: Frame, batch: Index, line: Index, steps: IndexSpan, to: Pointer, multiple: int = 1
    ) -> None:
        """Copy some steps of a line, and add zeros up to a multiple of so many.

        They start at a multiple of a vector unless K is ragged, and `to` has one to spare at each end.
        """
        k, depth, dtype = frame.k, self.matmul.depth, self.word.element
        lanes = min(k.target.lanes(dtype), power_below(depth))
        with blocks(k, steps, lanes) as vector:
            # The last vector overlaps the one before, so that it needs no code of its own.
            may_overrun = depth % lanes or self.matmul.is_depth_ragged
            first = vector.start.clamp(0, depth - lanes) if may_overrun else vector.start
            values = self.elements(frame, batch, line, first + lane_indices(lanes)[0])
            shifted(to, first - steps.start, dtype).store(values.splat(lanes))
        if depth % multiple:
            shifted(to, steps.size, dtype).store(k.constant(0, dtype, multiple))


def _reads(root: Node, index: MultiIndex) -> Iterator[tuple[Node, Index]]:
    """The parameters that an element is made from, and the offset in each. Looked-up indices count as 0."""
    pending, seen = [(root, index)], {root}
    while pending:
        node, at = pending.pop()
        if node.op is Op.PARAMETER:
            yield node, linearize(at, node.dims)
        elif node.op in maps.MOVES:
            pending.append((node.operands[0], maps.moved(node, at, _unknown)))
        elif node.op in maps.CHOICES:
            pending += [(x, there) for x, there, _ in maps.choices(node, at, _unknown) if x not in seen]
            seen.update(node.operands)
        elif node.op.elementwise:
            pending += [(x, at) for x in node.operands if x not in seen]
            seen.update(node.operands)


def _unknown(node: Node, at: MultiIndex, limit: int) -> Index:
    return Var(0, limit).index


def _distance(offset: Index, var: Var) -> int:
    """How far apart the elements at two neighbouring values of a variable are, away from any padding."""

    def at(value: int) -> int:
        return int(offset.evaluate(lambda other: value if other is var else other.high // 2))

    even_middle = var.high // 4 * 2
    return abs(at(even_middle + 1) - at(even_middle))
