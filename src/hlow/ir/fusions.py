"""The kinds of fusion. In XLA: HloInstruction::FusionKind, which has the first four."""

from __future__ import annotations

from collections.abc import Iterable
from enum import StrEnum

from hlow.ir.graph import Computation, Node
from hlow.ir.ops import Op


class FusionKind(StrEnum):
    LOOP = "kLoop"  # each element of the results is computed on its own
    INPUT = "kInput"  # one long reduction, with its producers and an elementwise epilogue
    OUTPUT = "kOutput"  # a dot or a convolution, with its epilogue
    CUSTOM = "kCustom"  # any other hero, with its producers

    ROW_PIPELINE = "kRowPipeline"  # holds fusions that take each of its `rows` in turn
    HORIZONTAL = "kHorizontal"  # holds unrelated fusions that run side by side
    SIDE_OUTPUTS = "kSideOutputs"  # a reduction that also stores arrays of its operand's size
    SLICES = "kSlices"  # several slices of one value
    TRANSPOSED_OUTPUT = "kTransposedOutput"  # a reduction whose result is stored transposed

    @property
    def is_merged(self) -> bool:
        """Whether it is made of other fusions, so that its results need not share one loop."""
        return self not in (FusionKind.LOOP, FusionKind.INPUT, FusionKind.OUTPUT, FusionKind.CUSTOM)


def fusion_of(kind: FusionKind, body: Computation, operands: Iterable[Node], rows: int = 0) -> Node:
    origin = next((x.origin for x in body.results if x.origin), None)
    return Node(Op.FUSION, tuple(operands), {"kind": kind, "calls": body, "rows": rows}, body.result_shape, origin)
