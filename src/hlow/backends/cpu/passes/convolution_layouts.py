"""Give a convolution the order of axes that the CPU's kernels read best. In XLA: ConvCanonicalization."""

from __future__ import annotations

import math

from hlow.analysis.matmuls import Convolution, minor_axis
from hlow.backends.cpu import tuning
from hlow.ir import Dims, Node, Op, build, make
from hlow.ir.attributes import ConvAxes
from hlow.ir.shapes import inverse_permutation, other_axes
from hlow.passes.dots.canonical import widened, with_explicit_padding
from hlow.passes.dots.dilations import by_phases


def for_kernels(conv: Convolution) -> Node:
    """A kernel whose vectors run along groups skips a few holes for less than it costs to interleave phases."""
    phases = math.prod(w.base_dilation for w in conv.node.attrs["window"])
    if conv.is_thin and _runs_along_groups(conv) and phases <= tuning.CONVOLUTION_FEW_PHASES:
        return _in_kernel_layout(conv)
    return by_phases(conv, _in_kernel_layout)


def _runs_along_groups(conv: Convolution) -> bool:
    spatial, minor = conv.axes.output_spatial, minor_axis(conv.node.dims)
    has_long_rows = minor in spatial and conv.node.dims[minor] >= tuning.CONVOLUTION_SHORT_AXIS
    return not spatial or (conv.batches >= 4 and not has_long_rows)


def _in_kernel_layout(conv: Convolution) -> Node:
    """The convolution with the axis that vectors run along last, and with no padding unless whole vectors lie in it."""
    axes, node = conv.axes, conv.node
    if not conv.is_thin:
        return _with_last(widened(with_explicit_padding(conv)), None, axes.kernel_output, axes.output_feature)
    if _runs_along_groups(conv):
        grouped = axes.input_batch if conv.groups_batch else axes.input_feature
        return _with_last(conv, grouped, axes.kernel_output, axes.output_feature)
    long = [i for i, d in enumerate(axes.output_spatial) if node.dims[d] >= tuning.CONVOLUTION_SHORT_AXIS]
    along = max(long or range(len(axes.output_spatial)), key=axes.output_spatial.__getitem__)
    return _with_last(with_explicit_padding(conv), axes.input_spatial[along], None, axes.output_spatial[along])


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
