"""The reducer of a reduction or a scan that a kernel splits among lanes or threads by itself."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.analysis.reducers import monoid_ops
from hlow.codegen.arrays import Buffer, store_all
from hlow.codegen.convert import convert
from hlow.codegen.elemental import Elemental
from hlow.codegen.reductions import Reducer
from hlow.indexing import Index, MultiIndex
from hlow.indexing.lines import Lines
from hlow.ir import Node, Op
from hlow.llvm.values import Value

Values = Sequence[Value]  # one for each array of a variadic op


class AssociativeReducer:
    """Nothing is assumed of a reducer but that it is associative: it needs no identity. Narrow floats sum in f32."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.inputs = node.operands[: len(node.operands) // 2]
        self.ops = monoid_ops(node.attrs["to_apply"]) or ()  # if there are any, they commute
        sums = [op is Op.ADD for op in self.ops] or [False] * len(self.inputs)
        self.dtypes = [x.dtype.accumulator if is_sum else x.dtype for x, is_sum in zip(self.inputs, sums)]

    def read(self, e: Elemental, at: MultiIndex) -> Values:
        return [convert(e(x, at), dtype) for x, dtype in zip(self.inputs, self.dtypes)]

    def initial(self, e: Elemental) -> Values:
        return [convert(e(x, ()), dtype) for x, dtype in zip(self.node.operands[len(self.inputs) :], self.dtypes)]

    def combine(self, e: Elemental, earlier: Values, later: Values) -> Values:
        lanes = max(x.lanes for x in (*earlier, *later))
        return [x.splat(lanes) for x in Reducer(e, self.node).combine(earlier, later)]

    def rounded(self, totals: Values) -> Values:
        return [convert(total, x.dtype) for total, x in zip(totals, self.inputs)]


class Scan(AssociativeReducer):
    """A prefix scan. `step` counts along its axis, in the direction of the scan."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.lines = Lines(self.inputs[0].dims, *node.attrs["dimensions"])
        self.is_reverse = node.attrs["is_reverse"]

    def index(self, line: Index, step: Index) -> MultiIndex:
        return self.lines.index(line, self.lines.length - 1 - step if self.is_reverse else step)

    def combine(self, e: Elemental, earlier: Values, later: Values) -> Values:
        return super().combine(e, later, earlier) if self.is_reverse else super().combine(e, earlier, later)

    def store(self, e: Elemental, outputs: Sequence[Buffer], line: Index, step: Index, totals: Values) -> None:
        """The initial value is joined on last, since it may be no identity, and on the left in either direction."""
        store_all(outputs, self.index(line, step), self.rounded(super().combine(e, self.initial(e), totals)))
