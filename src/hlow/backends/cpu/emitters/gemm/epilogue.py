"""A GEMM's epilogue: from its sums, through the fused elementwise ops, to the fusion's results."""

from __future__ import annotations

from collections.abc import Callable

from hlow.analysis.matmuls import accumulator_of
from hlow.backends.cpu.emitters.gemm.spans import IndexSpan, shifted, vectors
from hlow.backends.cpu.emitters.strategy import Frame
from hlow.codegen.convert import convert
from hlow.indexing import Index, MultiIndex
from hlow.ir import Node
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


def store_sums(frame: Frame, node: Node, at: MultiIndex, sums: Value) -> None:
    frame.store_results(node, at, convert(sums, node.dtype))


def store_line(
    frame: Frame,
    node: Node,
    sums: Pointer,
    span: IndexSpan,
    total: int,
    at: Callable[[Index], MultiIndex],
    width: int = 0,
) -> None:
    """Finish a span of a line of `total` elements. Its sums are in memory, so that the epilogue is emitted once."""
    dtype = accumulator_of(node)
    for along, index, lanes in vectors(frame.k, span, width or frame.k.target.lanes(dtype), total):
        store_sums(frame, node, at(index), shifted(sums, along, dtype).load(dtype, lanes))
