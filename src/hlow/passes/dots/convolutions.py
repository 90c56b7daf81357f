"""Rewrites of a convolution: into loops, or into the forms that its kernels read best."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlow.analysis.matmuls import Convolution, minor_axis
from hlow.indexing.rounding import ceil_div
from hlow.ir import Dims, Node, Op, build, make
from hlow.ir.attributes import ConvAxes, WindowAxis
from hlow.ir.shapes import inverse_permutation, other_axes
from hlow.passes.dots.matrices import summed_as

_SHORT_AXIS = 8  # elements; too few to fill a vector
_WORTH_SPLITTING = 1 << 23  # multiplications, against the time to compile more kernels


def for_kernels(conv: Convolution) -> Node:
    """The convolution with the axis that vectors run along last, and with no padding unless whole vectors skip it."""
    axes, node = conv.axes, conv.node
    if not conv.is_thin:
        gapped = [i for i, w in enumerate(node.attrs["window"]) if 1 < w.base_dilation <= 4 and w.stride == 1]
        if gapped and node.shape.size * conv.depth >= _WORTH_SPLITTING:
            return _by_phases(conv, gapped)
        return _with_last(_widened(_padded(conv)), None, axes.kernel_output, axes.output_feature)
    minor = minor_axis(node.dims)
    has_long_rows = minor in axes.output_spatial and node.dims[minor] >= _SHORT_AXIS
    if not axes.output_spatial or (conv.batches >= 4 and not has_long_rows):
        grouped = axes.input_batch if conv.groups_batch else axes.input_feature
        return _with_last(conv, grouped, axes.kernel_output, axes.output_feature)
    long = [i for i, d in enumerate(axes.output_spatial) if node.dims[d] >= _SHORT_AXIS]
    along = max(long or range(len(axes.output_spatial)), key=axes.output_spatial.__getitem__)
    return _with_last(_padded(conv), axes.input_spatial[along], None, axes.output_spatial[along])


def _by_phases(conv: Convolution, gapped: Sequence[int]) -> Node:
    """Skip the zeros in a dilated input, which a strided convolution's gradient has.

    Outputs that are a dilation apart meet elements with the same taps, so they are a plain convolution of their own.
    """
    if not gapped:
        return for_kernels(conv)
    node, axes, (i, *others) = conv.node, conv.axes, gapped
    window, along = node.attrs["window"], axes.output_spatial[i]
    w, length = window[i], conv.input.dims[axes.input_spatial[i]]
    gap, points = w.base_dilation, ceil_div(node.dims[along], w.base_dilation)
    period = gap // math.gcd(gap, w.window_dilation)  # of the taps that meet elements

    # All phases share one padded input, and each crops it.
    low = max(0, w.low // gap)
    high = max(0, points + (gap - 1 + (w.size - 1) * w.window_dilation - w.low) // gap - length)
    x = build.pad(conv.input, 0, [(low, high) if d == axes.input_spatial[i] else (0, 0) for d in range(len(node.dims))])
    kernel = make(Op.REVERSE, conv.kernel, dimensions=(axes.kernel_spatial[i],)) if w.reversed else conv.kernel
    shape = node.shape.with_dims(points if d == along else n for d, n in enumerate(node.dims))

    def phase(first_output: int) -> Node:
        places = [first_output + tap * w.window_dilation - w.low for tap in range(w.size)]
        taps = [tap for tap, place in enumerate(places) if place % gap == 0]
        if not taps:
            return build.full(shape, 0)
        start, dilation = low + places[taps[0]] // gap, w.window_dilation * period // gap
        unused = low + length + high - (start + points + (len(taps) - 1) * dilation)
        plain = (*window[:i], WindowAxis(len(taps), 1, -start, -unused, 1, dilation), *window[i + 1 :])
        weights = build.slice_along(kernel, axes.kernel_spatial[i], taps[0], w.size, period)
        part = make(Op.CONVOLUTION, x, weights, shape=shape, origin=node.origin, **{**node.attrs, "window": plain})
        return _by_phases(Convolution(part), others)

    woven = build.stack([phase(r) for r in range(gap)], along + 1)
    woven = build.reshape(woven, [points * gap if d == along else n for d, n in enumerate(node.dims)])
    return build.slice_along(woven, along, 0, node.dims[along])


def _padded(conv: Convolution) -> Convolution:
    """With the input's padding and dilation made by a pad, which its producers fuse into. Cropping is free."""
    window: Sequence[WindowAxis] = conv.node.attrs["window"]
    amounts = {d: (max(w.low, 0), max(w.high, 0), w.base_dilation - 1) for d, w in zip(conv.axes.input_spatial, window)}
    padded = build.pad(conv.input, 0, [amounts.get(d, (0, 0, 0)) for d in range(len(conv.input.dims))])
    plain = tuple(w._replace(low=min(w.low, 0), high=min(w.high, 0), base_dilation=1) for w in window)
    return Convolution(conv.node.with_operands([padded, conv.kernel]).with_attrs(window=plain))


def _widened(conv: Convolution) -> Convolution:
    """With operands converted ahead, since each element of the input is in many patches."""
    return Convolution(conv.node.with_operands([build.convert(x, conv.accumulator) for x in conv.node.operands]))


def _with_last(conv: Convolution, *last: int | None) -> Node:
    """The same result, by a convolution whose input, kernel and output have these axes last."""
    node, axes = conv.node, conv.axes
    orders = [_order_with_last(x.dims, d) for x, d in zip((*node.operands, node), last)]
    labels = ConvAxes(
        *_relabelled(orders[0], axes.input_batch, axes.input_feature, axes.input_spatial),
        *_relabelled(orders[1], axes.kernel_input, axes.kernel_output, axes.kernel_spatial),
        *_relabelled(orders[2], axes.output_batch, axes.output_feature, axes.output_spatial),
    )
    moved = make(
        Op.CONVOLUTION,
        *map(build.transpose, node.operands, orders),
        shape=node.shape.with_dims(node.dims[d] for d in orders[2]),
        origin=node.origin,
        **{**node.attrs, "dim_labels": labels},
    )
    return build.transpose(moved, inverse_permutation(orders[2]))


def _relabelled(order: Dims, one: int, other: int, spatial: Dims) -> tuple[int, int, Dims]:
    return order.index(one), order.index(other), tuple(map(order.index, spatial))


def _order_with_last(dims: Dims, axis: int | None) -> Dims:
    return tuple(range(len(dims))) if axis is None else (*other_axes(len(dims), [axis]), axis)


def as_loops(conv: Convolution) -> Node:
    """A sum over gathered patches, on axes [batch, group, feature in, (point, tap)..., feature out]."""
    conv = _widened(_padded(conv))
    node, axes, groups = conv.node, conv.axes, conv.batches
    window, points = node.attrs["window"], [node.dims[d] for d in axes.output_spatial]
    batch, inputs = node.dims[axes.output_batch], conv.kernel.dims[axes.kernel_input]

    x = build.transpose(conv.input, [axes.input_batch, axes.input_feature, *axes.input_spatial])
    if conv.groups_batch:
        x = build.transpose(build.reshape(x, (groups, batch, *x.dims[1:])), [1, 0, *range(2, len(x.dims) + 1)])
    x = build.reshape(x, (batch, groups, inputs, *[conv.input.dims[d] for d in axes.input_spatial]))
    for i, (w, count) in enumerate(zip(window, points)):
        x = _patches(x, 3 + 2 * i, w, count)

    kernel = build.transpose(conv.kernel, [axes.kernel_input, *axes.kernel_spatial, axes.kernel_output])
    kernel = build.reshape(kernel, (*kernel.dims[:-1], groups, conv.columns))
    kernel = build.transpose(kernel, [len(window) + 1, *range(len(window) + 1), len(window) + 2])

    dims, taps = (*x.dims, conv.columns), (2, *range(4, len(x.dims), 2))
    terms = build.broadcast(x, dims, range(len(x.dims))) * build.broadcast(kernel, dims, [1, *taps, len(x.dims)])
    total = build.transpose(summed_as(terms, taps, node.dtype), [0, *range(2, len(window) + 2), 1, len(window) + 2])
    order = axes.output_batch, *axes.output_spatial, axes.output_feature
    return build.transpose(build.reshape(total, [node.dims[d] for d in order]), inverse_permutation(order))


def _patches(x: Node, axis: int, w: WindowAxis, points: int) -> Node:
    """Two axes, [point, tap], in place of one."""
    point, tap = (build.iota((points, w.size), d) for d in (0, 1))
    places = point * w.stride + (w.size - 1 - tap if w.reversed else tap) * w.window_dilation - w.low
    return make(
        Op.GATHER,
        x,
        places,
        offset_dims=other_axes(len(x.dims) + 1, [axis, axis + 1]),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        index_vector_dim=2,
        slice_sizes=(*x.dims[:axis], 1, *x.dims[axis + 1 :]),
    )
