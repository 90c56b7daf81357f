"""The layouts that JAX's kernels assume. They work on raw memory, so in another layout an array means another."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hlow.decompositions.custom_calls.registry import CustomCall, Decomposition
from hlow.ir import Node, Shape, TupleShape, build
from hlow.ir.shapes import inverse_permutation

_ROW_MAJOR = re.compile("(cu|hip)(solver_syrk_ffi|_cholesky_update_ffi|_lu_pivots_to_permutation)")
_COLUMN_MAJOR = re.compile("lapack_.*|(cu|hip)(solver|sparse|hybrid)_.*|.*tridiagonal_solve_perturbed.*")


def expand_on_raw_memory(node: Node, decomposition: Decomposition) -> Node:
    """A call that constrains no layout is taken to have the right ones."""
    call, stated = CustomCall(node), node.attrs["operand_layout_constraints"]
    expansion = call.expand(decomposition)
    if not stated or not (_ROW_MAJOR.fullmatch(call.target) or _COLUMN_MAJOR.fullmatch(call.target)):
        return expansion
    is_column_major = not _ROW_MAJOR.fullmatch(call.target) and not call.config.flag("transposed", False)
    matrix_rank = max(x.shape.rank for x in node.operands)

    def assumed(shape: Shape) -> list[int]:
        order = list(range(shape.rank))
        return order[:-2] + order[-2:][::-1] if is_column_major and shape.rank == matrix_rank else order

    operands = tuple(_reread(x, shape.major_to_minor, assumed(shape)) for x, shape in zip(node.operands, stated))
    if operands != node.operands:
        expansion = CustomCall(node.with_operands(operands)).expand(decomposition)
    made = build.elements(expansion)
    results = [_reread(x, assumed(shape), shape.major_to_minor) for x, shape in zip(made, node.type.leaves())]
    return build.tuple_of(results) if isinstance(node.type, TupleShape) else results[0]


def _reread(x: Node, stored: Sequence[int], read: Sequence[int]) -> Node:
    """The array that is found by storing `x` in one order of its axes, and reading that memory in another."""
    if [d for d in stored if x.dims[d] > 1] == [d for d in read if x.dims[d] > 1] or not x.shape.size:
        return x
    memory = build.reshape(build.transpose(x, stored), [x.dims[d] for d in read])
    return build.transpose(memory, inverse_permutation(read))
