"""Matching a convolution to cuDNN's forward, input gradient or filter gradient, in NHWC, as tensor cores want it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from hlow.analysis.matmuls import Convolution
from hlow.backends.gpu.descriptions import ProblemDescription, ProblemKind, SpatialAxis, View
from hlow.backends.gpu.passes.offload.offers import Offer, Relayout
from hlow.ir import Dims, Node, Op, build, make
from hlow.ir.dtypes import BF16, F16, F32, F64
from hlow.ir.shapes import inverse_permutation

Operand = tuple[Node, Callable[[Node], Node]]
Spacing = tuple[int, int, int]  # a `SpatialAxis`, less the zeros after

_RESULT_TYPES = {F16: (F16, F32), BF16: (BF16, F32), F32: (F32,), F64: (F64,)}


def offer(conv: Convolution) -> Offer | None:
    node, window = conv.node, conv.node.attrs["window"]
    if node.dtype not in _RESULT_TYPES.get(conv.input.dtype, ()) or conv.kernel.dtype is not conv.input.dtype:
        return None
    if not 1 <= len(window) <= 3 or conv.is_thin:
        return None
    if conv.is_dilated:
        return None if conv.groups_batch or any(w.stride > 1 for w in window) else _input_gradient(conv)
    points = math.prod(node.dims[d] for d in conv.axes.output_spatial)
    if conv.groups_batch or (conv.batches == 1 and math.prod(w.size for w in window) > points > 1):
        return _filter_gradient(conv) if node.attrs["feature_group_count"] == 1 else None
    return _forward(conv)


def _forward(conv: Convolution) -> Offer | None:
    axes = conv.axes
    x = _in_order(conv.input, (axes.input_batch, *axes.input_spatial, axes.input_feature))
    w = _kernel(conv, (axes.kernel_output, *axes.kernel_spatial, axes.kernel_input), flips=False)
    spacings = [(each.low, each.stride, each.window_dilation) for each in conv.node.attrs["window"]]
    order = axes.output_batch, *axes.output_spatial, axes.output_feature
    return _offer(conv, ProblemKind.FORWARD, x, w, order, spacings)


def _input_gradient(conv: Convolution) -> Offer | None:
    """The input's dilation is the forward stride, and the filter runs backward."""
    axes, groups = conv.axes, conv.batches
    y = _in_order(conv.input, (axes.input_batch, *axes.input_spatial, axes.input_feature))
    kernel, flipped = _kernel(conv, (axes.kernel_input, *axes.kernel_spatial, axes.kernel_output), flips=True)

    def regrouped(x: Node) -> Node:
        """From [k in its group, ..., c] to [k, ..., c in its group]."""
        k, *taps, _ = (x := flipped(x)).dims
        x = build.reshape(x, (k, *taps, groups, conv.columns))
        x = build.transpose(x, (len(taps) + 1, *range(len(taps) + 1), len(taps) + 2))
        return build.reshape(x, (groups * k, *taps, conv.columns))

    window = conv.node.attrs["window"]
    spacings = [((w.size - 1) * w.window_dilation - w.low, w.base_dilation, w.window_dilation) for w in window]
    order = axes.output_batch, *axes.output_spatial, axes.output_feature
    return _offer(conv, ProblemKind.INPUT_GRADIENT, y, (kernel, regrouped), order, spacings)


def _filter_gradient(conv: Convolution) -> Offer | None:
    """Batches and features trade places, as do strides and dilations, and the kernel is the forward result."""
    axes = conv.axes
    x = _in_order(conv.input, (axes.input_feature, *axes.input_spatial, axes.input_batch))
    y = _kernel(conv, (axes.kernel_input, *axes.kernel_spatial, axes.kernel_output), flips=False)
    spacings = [(w.low, w.window_dilation, w.stride) for w in conv.node.attrs["window"]]
    order = axes.output_feature, *axes.output_spatial, axes.output_batch
    return _offer(conv, ProblemKind.FILTER_GRADIENT, x, y, order, spacings)


def _in_order(x: Node, order: Dims) -> Operand:
    return x, partial(build.transpose, permutation=order)


def _kernel(conv: Convolution, order: Dims, *, flips: bool) -> Operand:
    """The kernel as it meets the input, or the other way round; a reversal that the program makes may cancel."""
    kernel, spatial = conv.kernel, conv.axes.kernel_spatial
    axes = {d for d, w in zip(spatial, conv.node.attrs["window"]) if w.reversed != flips}
    if kernel.op is Op.REVERSE:
        kernel, axes = kernel.operands[0], axes ^ set(kernel.attrs["dimensions"])
    return kernel, lambda x: build.transpose(make(Op.REVERSE, x, dimensions=tuple(sorted(axes))) if axes else x, order)


def _offer(
    conv: Convolution, kind: ProblemKind, lhs: Operand, rhs: Operand, order: Dims, spacings: Sequence[Spacing]
) -> Offer | None:
    node, stored = conv.node, tuple(conv.node.dims[d] for d in order)
    unit = (1,) * (len(spacings) == 1)  # cuDNN wants two axes or three
    shapes = [*[lay_out(x).shape for x, lay_out in (lhs, rhs)], node.shape.with_dims(stored)]
    a, b, c = (View.features_last(x.dtype, (x.dims[0], x.dims[-1], *unit, *x.dims[1:-1])) for x in shapes)
    x, w, y = {
        ProblemKind.FORWARD: (a, b, c),
        ProblemKind.INPUT_GRADIENT: (c, b, a),
        ProblemKind.FILTER_GRADIENT: (a, c, b),
    }[kind]
    window = tuple(map(_sliding, x.dims[2:], w.dims[2:], y.dims[2:], [(0, 1, 1)] * len(unit) + list(spacings)))
    if any(min(axis) < 0 for axis in window):
        return None  # cuDNN cannot crop
    back = Relayout(inverse_permutation(order), node.dims)
    return Offer(ProblemDescription(kind, a, b, c, window), (node,), (lhs, rhs), stored, (back,))


def _sliding(length: int, taps: int, points: int, spacing: Spacing) -> SpatialAxis:
    """Of the paddings that give so many points, the nearest to symmetric, which the most algorithms take."""
    before, stride, dilation = spacing
    least = (points - 1) * stride + (taps - 1) * dilation + 1 - length - before
    return SpatialAxis(before, min(max(before, least), least + stride - 1), stride, dilation)
