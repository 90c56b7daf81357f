"""Rewrites of a convolution: into loops, or into the forms that its kernels read best."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.analysis.matmuls import Convolution, minor_axis
from hlow.ir import Dims, Node, Op, build, make
from hlow.ir.attributes import ConvAxes, WindowAxis
from hlow.ir.shapes import inverse_permutation, other_axes
from hlow.ir.slices import take_many
from hlow.passes.dots.matrices import summed_as

_SHORT_AXIS = 8  # elements; too few to fill a vector


def for_kernels(conv: Convolution) -> Node:
    """The convolution with the axis that vectors run along last, and with no padding unless whole vectors lie in it."""
    axes, node = conv.axes, conv.node
    if not conv.is_thin:
        return _with_last(_widened(_padded(conv)), None, axes.kernel_output, axes.output_feature)
    minor = minor_axis(node.dims)
    has_long_rows = minor in axes.output_spatial and node.dims[minor] >= _SHORT_AXIS
    if not axes.output_spatial or (conv.batches >= 4 and not has_long_rows):
        grouped = axes.input_batch if conv.groups_batch else axes.input_feature
        return _with_last(conv, grouped, axes.kernel_output, axes.output_feature)
    long = [i for i, d in enumerate(axes.output_spatial) if node.dims[d] >= _SHORT_AXIS]
    along = max(long or range(len(axes.output_spatial)), key=axes.output_spatial.__getitem__)
    return _with_last(_padded(conv), axes.input_spatial[along], None, axes.output_spatial[along])


def _padded(conv: Convolution) -> Convolution:
    """With the input's padding made by a pad, which its producers fuse into. Cropping is free."""
    window: Sequence[WindowAxis] = conv.node.attrs["window"]
    amounts = {d: (max(w.low, 0), max(w.high, 0)) for d, w in zip(conv.axes.input_spatial, window)}
    padded = build.pad(conv.input, 0, [amounts.get(d, (0, 0)) for d in range(len(conv.input.dims))])
    plain = tuple(w._replace(low=min(w.low, 0), high=min(w.high, 0)) for w in window)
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
    return take_many(x, axis, places)
