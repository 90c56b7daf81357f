"""A few elements from one end of a sort are a top-k, which takes one pass. In XLA: TopkRewriter."""

from __future__ import annotations

from hlow.analysis.sort_keys import sort_keys
from hlow.indexing.rounding import power_above
from hlow.ir import Node, Op, build, make
from hlow.ir.attributes import Range
from hlow.ir.dtypes import S32
from hlow.ir.rewrite import Rules
from hlow.ir.shapes import inverse_permutation, other_axes
from hlow.ir.slices import take_many

rules = Rules()

_LEAST_RATIO = 16  # of a line's length to what is kept; the whole sort may be wanted too


@rules.on(Op.SLICE, first=[Op.SORT, Op.GET_TUPLE_ELEMENT])
def sliced_sort_as_top_k(node: Node) -> Node | None:
    """`sort(x)[:k]` and `argsort(x)[-k:]`, for a comparator of one key. Ties stay in their order."""
    (x,), ranges = node.operands, node.attrs["slice"]
    sort, which = (x.operands[0], x.attrs["index"]) if x.op is Op.GET_TUPLE_ELEMENT else (x, 0)
    if sort.op is not Op.SORT:
        return None
    (axis,) = sort.attrs["dimensions"]
    length, (start, limit, stride) = x.dims[axis], ranges[axis]
    from_end = length - start < limit
    count = power_above(min(limit, length - start))  # so that slices of like size share one top-k
    keys = sort_keys(sort.attrs["to_apply"]) if count * _LEAST_RATIO <= length <= S32.max else None
    if keys is None or len(keys) > 1:
        return None
    order = (*other_axes(len(x.dims), [axis]), axis)
    lines = [build.transpose(operand, order) for operand in sort.operands]
    values = build.inline_elementwise(keys[0].function, lines)
    assert values, "a sort key is elementwise"
    indices = _top_indices(values[0], count, keys[0].is_descending, from_end)
    last = len(order) - 1
    kept = build.transpose(take_many(lines[which], last, indices, batch=last), inverse_permutation(order))
    skipped = length - count if from_end else 0
    within = Range(start - skipped, limit - skipped, stride)
    return make(Op.SLICE, kept, slice=[*ranges[:axis], within, *ranges[axis + 1 :]])


def _top_indices(keys: Node, count: int, is_descending: bool, from_end: bool) -> Node:
    """Where, in each line, the elements are that a stable sort puts at one end."""
    if not from_end:
        return build.element(make(Op.TOPK, keys, k=count, largest=is_descending), 1)
    last = (len(keys.dims) - 1,)
    backwards = _top_indices(make(Op.REVERSE, keys, dimensions=last), count, not is_descending, from_end=False)
    return keys.dims[-1] - 1 - make(Op.REVERSE, backwards, dimensions=last)
