"""Rewrites of a dot: into loops, or into the form that a matrix product's kernel reads best."""

from __future__ import annotations

import math

from hlow.analysis.matmuls import Dot, Factor, minor_axis
from hlow.ir import Dims, DType, Node, Op, build, make
from hlow.ir.shapes import Shape

_TINY_PRODUCT = 1000  # multiplications; under this, setting up tiles costs more than they save
_LONG_SUM = 64  # terms; enough to repay adding up a vector's lanes, or transposing the result
_FEW_ROWS = 16


def dot_of(lhs: Factor, rhs: Factor, like: Node) -> Dot:
    """The dot of two factors, with the type and precision of another. Sums follow the left one's memory."""
    summed = sorted(zip(lhs.summed, rhs.summed))
    axes = {
        "lhs_batch_dims": lhs.batch,
        "rhs_batch_dims": rhs.batch,
        "lhs_contracting_dims": tuple(d for d, _ in summed),
        "rhs_contracting_dims": tuple(d for _, d in summed),
    }
    shape = Shape(like.dtype, lhs.sizes(lhs.batch + lhs.free) + rhs.sizes(rhs.free))
    return Dot(make(Op.DOT, lhs.node, rhs.node, shape=shape, origin=like.origin, **{**like.attrs, **axes}))


def is_better_as_loops(dot: Dot) -> bool:
    """Whether tiles would be mostly empty, or an element is used too few times for them to pay."""
    if 1 in (dot.rows, dot.columns) or dot.depth < 4:
        return True
    if dot.columns < 4 and (dot.depth < _LONG_SUM or not dot.lhs.is_summed_last):
        return True
    return dot.rows * dot.columns * dot.depth < _TINY_PRODUCT * (2 if dot.rhs.is_summed_last else 1)


def as_loops(dot: Dot) -> Node:
    """A sum of products of broadcasts, which fuses like any other reduction."""
    lhs, rhs, node = dot.lhs, dot.rhs, dot.node
    dims, first_row, first_column = node.dims + lhs.sizes(lhs.summed), len(lhs.batch), len(lhs.batch + lhs.free)
    summed = range(len(node.dims), len(dims))

    def spread(factor: Factor, first: int) -> Node:
        ordered = build.transpose(factor.node, factor.batch + factor.free + factor.summed)
        axes = [*range(first_row), *range(first, first + len(factor.free)), *summed]
        return build.broadcast(build.convert(ordered, dot.accumulator), dims, axes)

    return summed_as(spread(lhs, first_row) * spread(rhs, first_column), tuple(summed), node.dtype)


def summed_as(terms: Node, axes: Dims, dtype: DType) -> Node:
    """Even a sum of one term starts from 0, which turns -0 into 0."""
    return build.convert(build.reduce(Op.ADD, terms, axes) if axes else terms + 0, dtype)


def untransposed(factor: Factor) -> Factor:
    """The factor read through its transpose, if that leaves the result's axes in their order."""
    if factor.node.op is not Op.TRANSPOSE:
        return factor
    source = factor.node.attrs["dimensions"]
    batch, free, summed = ([source[d] for d in axes] for axes in (factor.batch, factor.free, factor.summed))
    return Factor(factor.node.operands[0], batch, summed) if free == sorted(free) else factor


def is_short_and_wide(dot: Dot) -> bool:
    """Whether transposing the right operand to pack it would cost as much as the product itself."""
    return dot.rhs.is_summed_last and dot.rows <= _FEW_ROWS and dot.columns >= 8 * dot.rows and dot.depth >= _LONG_SUM


def makes_rows_last(transpose: Node, dot: Dot) -> bool:
    """Whether a transpose of the result makes rows the neighbours in memory."""
    minor = transpose.attrs["dimensions"][minor_axis(transpose.dims)]
    return dot.rows >= 4 and 0 <= minor - len(dot.lhs.batch) < len(dot.lhs.free)


def unswapped(swapped: Node, dot: Dot) -> Node:
    """The result of a dot, from that of the same one with its operands exchanged."""
    batch, rank = len(dot.lhs.batch), len(swapped.dims)
    first_row = rank - len(dot.lhs.free)
    return build.transpose(swapped, [*range(batch), *range(first_row, rank), *range(batch, first_row)])


def with_steps_last(factor: Factor) -> Factor:
    """The layout in which a left factor is read in place."""
    node = build.transpose(factor.node, factor.batch + factor.free + factor.summed)
    return Factor(node, range(len(factor.batch)), range(len(factor.batch + factor.free), len(node.dims)))


def with_columns_last(factor: Factor) -> Factor:
    """A layout in which a right factor is read in place: [batch..., step..., column]."""
    ordered = build.transpose(factor.node, factor.batch + factor.summed + factor.free)
    first, last = len(factor.batch), len(factor.batch + factor.summed)
    flat = build.reshape(ordered, (*ordered.dims[:last], math.prod(ordered.dims[last:])))
    return Factor(flat, range(first), range(first, last))


def in_panels(factor: Factor, width: int) -> Factor:
    """The best layout for a right factor: [batch..., panel, step..., column in the panel]. Zeros fill the last."""
    flat = with_columns_last(factor).node
    (*outer, columns), first = flat.dims, len(factor.batch)
    padded = build.pad(flat, 0, [(0, 0)] * len(outer) + [(0, -columns % width)])
    split = build.reshape(padded, (*outer, padded.dims[-1] // width, width))
    node = build.transpose(split, [*range(first), len(outer), *range(first, len(outer)), len(outer) + 1])
    return Factor(node, range(first), range(first + 1, len(outer) + 1))


def cropped(wider: Dot, dot: Dot) -> Node:
    """The result of a dot, from that of one whose columns have another shape and perhaps some padding."""
    flat = build.reshape(wider.node, (*dot.groups[0], *dot.groups[1], wider.columns))
    return build.reshape(build.slice_along(flat, len(flat.dims) - 1, 0, dot.columns), dot.node.dims)
