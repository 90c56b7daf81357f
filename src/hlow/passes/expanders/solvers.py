"""Cholesky and triangular solve as library calls. In XLA: CholeskyExpander and TriangularSolveExpander."""

from __future__ import annotations

from hlow.decompositions.linalg import cholesky_with_info, nan_like, triangle, where_items
from hlow.ir import Node, build, library_calls
from hlow.ir.library_calls import transposed


def cholesky(node: Node) -> Node:
    lower = node.attrs["lower"]
    factor, info = cholesky_with_info(_widened(node.operands[0]), lower=lower)
    factor = build.select(triangle(factor.dims, lower=lower), factor, 0)
    return build.convert(where_items(info.eq(0), factor, nan_like(factor)), node.dtype)


def triangular_solve(node: Node) -> Node:
    a, b, options = by_columns(node)
    (x,) = library_calls.call("triangular_solve", a, b, **options)
    return build.convert(transposed(x), node.dtype)


def by_columns(node: Node) -> tuple[Node, Node, dict[str, bool]]:
    """The operands and options of the transposed equation, which is free, since a library takes matrices by columns."""
    a, b = (transposed(_widened(x)) for x in node.operands)
    attrs = node.attrs
    adjoint = attrs["transpose_a"] == "ADJOINT" and a.dtype.is_complex
    options = {
        "left": not attrs["left_side"],
        "lower": not attrs["lower"],
        "unit": attrs["unit_diagonal"],
        "adjoint": adjoint,
        "transpose": attrs["transpose_a"] != "NO_TRANSPOSE" and not adjoint,
    }
    return a, b, options


def _widened(x: Node) -> Node:
    return build.convert(x, x.dtype.accumulator)
