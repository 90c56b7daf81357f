"""Dot strength reduction: a dot or a convolution as a multiply and a reduce, which fuse like any others.

In XLA: DotStrengthReduction.
"""

from __future__ import annotations

from hlow.analysis.matmuls import Convolution, Dot, DotOperand, is_better_as_reduction
from hlow.ir import Dims, DType, Node, Op, build
from hlow.ir.attributes import WindowAxis
from hlow.ir.shapes import inverse_permutation
from hlow.ir.slices import take_many
from hlow.options import Options
from hlow.passes.dots.canonical import widened, with_explicit_padding


def should_be_reduction(dot: Dot, options: Options) -> bool:
    is_free_to_choose = options.dot_strategy == "auto" or dot.depth == 1
    return options.dot_strategy == "naive" or (is_free_to_choose and is_better_as_reduction(dot))


def dot_as_reduction(dot: Dot, *, depth_first: bool = False) -> Node:
    """Broadcast both operands to [batch..., M..., N..., K...], multiply, and sum over K. Or K comes first of all.

    Before:
        y = f32[64] dot(a, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    After:
        b = f32[64,8] broadcast(x), dimensions={1}
        p = f32[64,8] multiply(a, b)
        y = f32[64] reduce(p, zero), dimensions={1}, to_apply=add
    """
    lhs, rhs, node = dot.lhs, dot.rhs, dot.node
    depth = lhs.sizes(lhs.contracting)
    dims, start = (depth + node.dims, len(depth)) if depth_first else (node.dims + depth, 0)
    first_row, first_column = start + len(lhs.batch), start + len(lhs.batch + lhs.free)
    contracting = range(start) if depth_first else range(len(node.dims), len(dims))

    def broadcast(operand: DotOperand, first: int) -> Node:
        axes = [*range(start, first_row), *range(first, first + len(operand.free)), *contracting]
        sources = dict(zip(axes, operand.batch + operand.free + operand.contracting))
        ordered = build.transpose(operand.node, [sources[d] for d in sorted(axes)])
        return build.broadcast(build.convert(ordered, dot.accumulator), dims, sorted(axes))

    return summed(broadcast(lhs, first_row) * broadcast(rhs, first_column), tuple(contracting), node.dtype)


def summed(terms: Node, axes: Dims, dtype: DType) -> Node:
    """Even a sum of one term starts from 0, which turns -0 into 0."""
    return build.convert(build.reduce(Op.ADD, terms, axes) if axes else terms + 0, dtype)


def convolution_as_reduction(conv: Convolution) -> Node:
    """A sum over the patches that im2col gathers, on axes [batch, group, feature in, (point, tap)..., feature out]."""
    conv = widened(with_explicit_padding(conv))
    node, axes, groups = conv.node, conv.axes, conv.batches
    window, points = node.attrs["window"], [node.dims[d] for d in axes.output_spatial]
    batch, inputs = node.dims[axes.output_batch], conv.kernel.dims[axes.kernel_input]

    x = build.transpose(conv.input, [axes.input_batch, axes.input_feature, *axes.input_spatial])
    if conv.groups_batch:
        x = build.transpose(build.reshape(x, (groups, batch, *x.dims[1:])), [1, 0, *range(2, len(x.dims) + 1)])
    x = build.reshape(x, (batch, groups, inputs, *[conv.input.dims[d] for d in axes.input_spatial]))
    for i, (w, count) in enumerate(zip(window, points)):
        x = _im2col(x, 3 + 2 * i, w, count)

    kernel = build.transpose(conv.kernel, [axes.kernel_input, *axes.kernel_spatial, axes.kernel_output])
    kernel = build.reshape(kernel, (*kernel.dims[:-1], groups, conv.columns))
    kernel = build.transpose(kernel, [len(window) + 1, *range(len(window) + 1), len(window) + 2])

    dims, taps = (*x.dims, conv.columns), (2, *range(4, len(x.dims), 2))
    terms = build.broadcast(x, dims, range(len(x.dims))) * build.broadcast(kernel, dims, [1, *taps, len(x.dims)])
    total = build.transpose(summed(terms, taps, node.dtype), [0, *range(2, len(window) + 2), 1, len(window) + 2])
    order = axes.output_batch, *axes.output_spatial, axes.output_feature
    return build.transpose(build.reshape(total, [node.dims[d] for d in order]), inverse_permutation(order))


def _im2col(x: Node, axis: int, w: WindowAxis, points: int) -> Node:
    """Two axes, [point, tap], in place of one."""
    point, tap = (build.iota((points, w.size), d) for d in (0, 1))
    indices = point * w.stride + (w.size - 1 - tap if w.reversed else tap) * w.window_dilation - w.low
    return take_many(x, axis, indices)
