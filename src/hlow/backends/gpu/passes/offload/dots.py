"""Matching a dot to a strided batched GEMM, with its transposes folded into the strides."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from hlow.analysis.matmuls import Dot, DotOperand, is_wanted_transposed
from hlow.backends.gpu.descriptions import ProblemDescription, ProblemKind, View
from hlow.backends.gpu.passes.offload.offers import Offer, Relayout
from hlow.ir import Dims, Node, Op, build
from hlow.ir.dtypes import BF16, C64, C128, F16, F32, F64, S8, S32
from hlow.ir.shapes import inverse_permutation, strides_of

_RESULT_TYPES = {F16: (F16, F32), BF16: (BF16, F32), F32: (F32,), F64: (F64,), C64: (C64,), C128: (C128,), S8: (S32,)}


def offer(dot: Dot, users: Sequence[Node]) -> Offer | None:
    node, dtype = dot.node, dot.lhs.node.dtype
    if node.dtype not in _RESULT_TYPES.get(dtype, ()) or dot.rhs.node.dtype is not dtype:
        return None
    if min(dot.rows, dot.columns, dot.depth) < 4:
        return None  # memory bounds it, so it is better as a reduction that fuses
    lhs, rhs, batch = dot.lhs, dot.rhs, len(dot.lhs.batch)
    order = tuple(range(len(node.dims)))
    if is_wanted_transposed(dot, users):
        order = order[:batch] + order[batch + len(lhs.free) :] + order[batch : batch + len(lhs.free)]
        lhs, rhs = rhs, lhs
    (left, a), (right, b) = _matrix(lhs), _matrix(rhs)
    right = View(dtype, *[(x[0], x[2], x[1]) for x in (right.dims, right.strides)])
    dims = dot.batches, left.dims[1], right.dims[2]
    description = ProblemDescription(ProblemKind.MATMUL, left, right, View(node.dtype, dims, strides_of(dims)))
    stored = tuple(node.dims[d] for d in order)
    return Offer(description, (node,), (a, b), stored, (Relayout(inverse_permutation(order), node.dims),))


def _matrix(operand: DotOperand) -> tuple[View, tuple[Node, Callable[[Node], Node]]]:
    """An operand as [batch, free, contracted]: read through its transpose, or where it lies, or else from a copy."""
    node, groups = operand.node, (operand.batch, operand.free, operand.contracting)
    batches, free_size, depth = dims = tuple(math.prod(operand.sizes(axes)) for axes in groups)
    candidates = [(node, strides_of(node.dims))]
    if node.op is Op.TRANSPOSE:
        source = node.operands[0]
        candidates.insert(0, (source, tuple(strides_of(source.dims)[d] for d in node.attrs["dimensions"])))
    for x, strides in candidates:
        batch, free, contracted = (_merged(node.dims, strides, axes) for axes in groups)
        is_contiguous = contracted == 1 or (free == 1 and node.dtype is not S8)  # cuBLAS sums bytes only along memory
        if is_contiguous and free and contracted and (batch or batches == 1):
            return View(node.dtype, dims, (batch or free_size * depth, free, contracted)), (x, lambda x: x)
    copy = partial(build.transpose, permutation=operand.batch + operand.free + operand.contracting)
    return View(node.dtype, dims, strides_of(dims)), (node, copy)


def _merged(dims: Dims, strides: Dims, axes: Dims) -> int:
    """The stride of some axes taken as one; 0 if they are not evenly spaced, or hold just one element."""
    long = [d for d in axes if dims[d] > 1]
    return strides[long[-1]] if long and all(strides[a] == strides[b] * dims[b] for a, b in pairwise(long)) else 0
