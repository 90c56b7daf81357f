"""Exact and approximate top-k."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.decompositions.custom_calls.registry import CustomCall, Results, handles
from hlow.errors import ShapeError
from hlow.ir import Computation, Node, Op, Shape, build, make
from hlow.ir.dtypes import S32


@handles("TopK", r"mhlo\.topk")
def _top_k(call: CustomCall, x: Node) -> Results:
    k, largest = call.result(0, 1).dims[-1], call.config.flag("largest", True)
    if call.config.integer("k", k) != k:
        raise ShapeError(f"k must be the size of the result's last axis, which is {k}")
    comparators: tuple[Computation, ...] = call.node.attrs["called_computations"]
    call.config.ignore("is_stable")  # a stable result is right either way
    is_total = call.config.enum("order", ["TOTAL", "PARTIAL"] if comparators else ["TOTAL"]) == "TOTAL"
    if not x.dims or (is_total and all(map(_is_greater, comparators))):
        return build.elements(make(Op.TOPK, x, k=k, largest=largest))
    count, axis = len(comparators[0].parameters), x.shape.rank - 1
    if len(comparators) > 1 or count not in (2, 4) or not largest:
        raise ShapeError("expected one comparator, of values or of values and places, and no other order")
    shapes = [Shape(x.dtype)] * 2 + [Shape(S32)] * 2
    if list(comparators[0].parameter_shapes) != shapes[:count]:
        raise ShapeError(f"the comparator cannot take elements of {x.shape}")
    precedes = build.trace("precedes", shapes, lambda *xs: build.inline(comparators[0], xs[:count]))
    return _first([x, build.iota(x.dims, axis)], axis, k, precedes)


def _is_greater(comparator: Computation) -> bool:
    root = comparator.root
    in_order = list(root.operands) == list(comparator.parameters[:2])
    return root.op is Op.COMPARE and root.attrs["direction"] == "GT" and in_order


def _first(arrays: Sequence[Node], axis: int, count: int, comparator: Computation) -> Results:
    ordered = make(Op.SORT, *arrays, dimensions=(axis,), is_stable=True, to_apply=comparator)
    return [build.slice_along(x, axis, 0, count) for x in build.elements(ordered)]


@handles("ApproxTopK")
def _approximate_top_k(call: CustomCall, *operands: Node) -> Results:
    """The exact answer meets any recall target. The operands are arrays, then an initial value for each."""
    arrays, axis = operands[: len(operands) // 2], call.config.integer("reduction_dim")
    comparators: tuple[Computation, ...] = call.node.attrs["called_computations"]
    if len(comparators) != 1 or len(operands) % 2:
        raise ShapeError("expected one comparator, and an initial value for each array")
    if not 0 <= axis < call.result(0).rank:
        raise ShapeError(f"reduction_dim cannot be {axis}")
    # These decide only how many are found, which the result's shape says too.
    call.config.ignore("top_k", "recall_target", "aggregate_to_topk", "reduction_input_size_override", "is_fallback")
    return _first(arrays, axis, call.result(0).dims[axis], comparators[0])
