"""Canonical forms of dots and convolutions: transposes folded, operands swapped or widened, padding made explicit.

In XLA: TransposeFolding and OperandUpcaster.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby

from hlow.analysis.matmuls import LONG_CONTRACTION, Convolution, Dot, DotOperand, has_many_axes
from hlow.ir import Node, Op, Shape, build, make
from hlow.ir.attributes import WindowAxis

_SHORT_RUN = 8  # elements


def of_one_kind(node: Node) -> Node:
    """With operands converted to the result's type, unless both are floats or both are integers."""
    given, wanted = node.operands[0].dtype, node.dtype
    if (given.is_float, given.is_integer) == (wanted.is_float, wanted.is_integer):
        return node
    return node.with_operands([build.convert(x, wanted) for x in node.operands])


def dot_of(lhs: DotOperand, rhs: DotOperand, like: Node) -> Dot:
    """The dot of two operands, with the type and precision of another. Sums follow the left one's memory."""
    contracting = sorted(zip(lhs.contracting, rhs.contracting))
    axes = {
        "lhs_batch_dims": lhs.batch,
        "rhs_batch_dims": rhs.batch,
        "lhs_contracting_dims": tuple(d for d, _ in contracting),
        "rhs_contracting_dims": tuple(d for _, d in contracting),
    }
    shape = Shape(like.dtype, lhs.sizes(lhs.batch + lhs.free) + rhs.sizes(rhs.free))
    return Dot(make(Op.DOT, lhs.node, rhs.node, shape=shape, origin=like.origin, **{**like.attrs, **axes}))


def with_transposes_folded(node: Node) -> Dot:
    dot = Dot(of_one_kind(node))
    return dot_of(_untransposed(dot.lhs), _untransposed(dot.rhs), dot.node)


def _untransposed(operand: DotOperand) -> DotOperand:
    """The operand read through its transpose, if that leaves the result's axes in their order."""
    if operand.node.op is not Op.TRANSPOSE:
        return operand
    source = operand.node.attrs["dimensions"]
    groups = operand.batch, operand.free, operand.contracting
    batch, free, contracting = ([source[d] for d in axes] for axes in groups)
    return DotOperand(operand.node.operands[0], batch, contracting) if free == sorted(free) else operand


def is_interleaved(operand: DotOperand) -> bool:
    """Whether free and contracting axes alternate in runs too short for a GEMM to read, as in a tensor network."""
    dims = operand.node.dims
    long_axes = [d for d, size in enumerate(dims) if size > 1 and d not in operand.batch]
    runs = [math.prod(dims[d] for d in run) for _, run in groupby(long_axes, operand.free.__contains__)]
    return len(runs) > 2 and (runs[-1] < _SHORT_RUN or has_many_axes(operand.node))


def as_matrices(dot: Dot) -> Dot:
    """With operands of [batch, M, K] and [batch, K, N], or as near as reshapes come. In XLA: DotDecomposer.

    An interleaved operand is transposed by a kernel of its own. Contractions of like size then share one GEMM.
    """

    def matrix(x: DotOperand, is_contracting_last: bool) -> DotOperand:
        is_contracting_last = is_contracting_last if is_interleaved(x) else x.is_contracting_last
        groups = [x.batch, *([x.free, x.contracting] if is_contracting_last else [x.contracting, x.free])]
        ordered = build.transpose(x.node, [d for group in groups for d in group])
        return DotOperand(
            build.reshape(ordered, [math.prod(x.sizes(g)) for g in groups]), [0], [1 + is_contracting_last]
        )

    # The larger operand's lines go along the lanes, unless it is deep enough to be read along K.
    is_deep = dot.depth >= LONG_CONTRACTION
    return dot_of(matrix(dot.lhs, is_deep or dot.rows <= dot.columns), matrix(dot.rhs, False), dot.node)


def unswapped(swapped: Node, dot: Dot) -> Node:
    """The result of a dot, from that of the same one with its operands exchanged."""
    batch, rank = len(dot.lhs.batch), len(swapped.dims)
    first_row = rank - len(dot.lhs.free)
    return build.transpose(swapped, [*range(batch), *range(first_row, rank), *range(batch, first_row)])


def with_explicit_padding(conv: Convolution) -> Convolution:
    """With the input's padding made by a pad, which its producers fuse into. Cropping is free."""
    window: Sequence[WindowAxis] = conv.node.attrs["window"]
    amounts = {d: (max(w.low, 0), max(w.high, 0)) for d, w in zip(conv.axes.input_spatial, window)}
    padded = build.pad(conv.input, 0, [amounts.get(d, (0, 0)) for d in range(len(conv.input.dims))])
    plain = tuple(w._replace(low=min(w.low, 0), high=min(w.high, 0)) for w in window)
    return Convolution(conv.node.with_operands([padded, conv.kernel]).with_attrs(window=plain))


def widened(conv: Convolution) -> Convolution:
    """With operands converted ahead, since each element of the input is in many patches."""
    return Convolution(conv.node.with_operands([build.convert(x, conv.accumulator) for x in conv.node.operands]))
