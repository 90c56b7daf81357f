"""The layouts that JAX's kernels need. They read raw memory, so in another layout an array would mean another."""

from __future__ import annotations

import re

from hlow.decompositions.custom_calls.registry import CustomCall
from hlow.errors import UnsupportedError
from hlow.ir import Shape

_ROW_MAJOR = re.compile("(cu|hip)(solver_syrk_ffi|_cholesky_update_ffi|_lu_pivots_to_permutation)")
_COLUMN_MAJOR = re.compile("lapack_.*|(cu|hip)(solver|sparse|hybrid)_.*|.*tridiagonal_solve_perturbed.*")


def check_layouts(call: CustomCall) -> None:
    """A call that constrains no layout is taken to have the right ones."""
    operands = call.node.attrs["operand_layout_constraints"]
    if not operands or not (_ROW_MAJOR.fullmatch(call.target) or _COLUMN_MAJOR.fullmatch(call.target)):
        return
    is_column_major = not _ROW_MAJOR.fullmatch(call.target) and not call.config.flag("transposed", False)
    matrix_rank = max(x.shape.rank for x in call.node.operands)
    for role, shapes in ("operand", operands), ("result", call.results):
        for number, shape in enumerate(leaf for each in shapes for leaf in each.leaves()):
            order = list(range(shape.rank))
            if is_column_major and shape.rank == matrix_rank:
                order[-2:] = order[-2:][::-1]
            if not _is_stored_in(order, shape):
                layout = ",".join(map(str, order[::-1]))
                raise UnsupportedError(f"{role} {number}, {shape}, must have the layout {{{layout}}}")


def _is_stored_in(order: list[int], shape: Shape) -> bool:
    stated, wanted = ([d for d in axes if shape.dims[d] > 1] for axes in (shape.major_to_minor, order))
    return stated == wanted or not shape.size
