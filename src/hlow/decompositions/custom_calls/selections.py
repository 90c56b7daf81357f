"""Exact and approximate top-k."""

from __future__ import annotations

from hlow.decompositions.custom_calls.call import Call, Results, handles
from hlow.errors import ShapeError
from hlow.ir import Computation, Node, Op, build, make


@handles("TopK", r"mhlo\.topk")
def _top_k(call: Call, x: Node) -> Results:
    return build.elements(make(Op.TOPK, x, k=call.result(0, 1).dims[-1], largest=bool(call.attrs.get("largest", True))))


@handles("ApproxTopK")
def _approximate_top_k(call: Call, *operands: Node) -> Results:
    """The exact answer meets any recall target. The operands are arrays, then an initial value for each."""
    arrays, axis = operands[: len(operands) // 2], call.attribute("reduction_dim", int)
    comparators: tuple[Computation, ...] = call.node.attrs["called_computations"]
    if len(comparators) != 1 or len(operands) % 2:
        raise ShapeError("expected one comparator, and an initial value for each array")
    ordered = make(Op.SORT, *arrays, dimensions=(axis,), is_stable=True, to_apply=comparators[0])
    return [build.slice_along(x, axis, 0, call.result(0, axis + 1).dims[axis]) for x in build.elements(ordered)]
