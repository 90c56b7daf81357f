"""Separable windows: a sum or an extreme over overlapping windows of several axes, taken an axis at a time.

Before:
    y = reduce-window(x), window={size=9x9}
After:
    y = reduce-window(reduce-window(x, window={size=9x1}), window={size=1x9})
"""

from __future__ import annotations

import math

from hlow.analysis.reducers import sole_op
from hlow.analysis.splats import splat_value
from hlow.backends.cpu import tuning
from hlow.ir import Node, Op, build, make
from hlow.ir.attributes import WindowAxis


def separate_window(node: Node) -> Node | None:
    """The initial value then counts once in each pass, so it must be 0 for a sum."""
    if len(node.operands) != 2 or node.dtype.is_complex or not node.shape.size:
        return None
    (x, initial), window, op = node.operands, node.attrs["window"], sole_op(node.attrs["to_apply"])
    zero = splat_value(initial)
    is_sum = op is Op.ADD and zero == 0
    long = [d for d, axis in enumerate(window) if axis.size > 1]
    if op is None or len(long) < 2 or not (is_sum or op in (Op.MAXIMUM, Op.MINIMUM, Op.AND, Op.OR)):
        return None
    first, taps = long[0], math.prod(axis.size for axis in window)
    between = x.shape.size // max(x.dims[first], 1) * node.dims[first]
    apart = between * (window[first].size + tuning.POOL_PASS_COST) + node.shape.size * taps // window[first].size
    if not between or apart >= node.shape.size * taps:
        return None
    dtype = node.dtype.accumulator if is_sum and node.dtype.is_float else node.dtype  # a sum is rounded only once
    x, initial = build.convert(x, dtype), build.constant(zero, dtype) if is_sum else initial
    for is_first in (True, False):
        part = tuple(axis if (d == first) == is_first else WindowAxis() for d, axis in enumerate(window))
        x = make(Op.REDUCE_WINDOW, x, initial, window=part, to_apply=build.combiner(op, dtype))
    return build.convert(x, node.dtype)
