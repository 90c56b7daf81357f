"""Constant folding, by the interpreter. In XLA: HloConstantFolding.

Only ops with one exact answer are folded, so folding never changes a result.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import numpy as np

from hlow.indexing import maps
from hlow.ir import Node, Op, build
from hlow.ir.rewrite import Rules

rules = Rules()

_MOST_COMPUTED = 1 << 16  # elements; a kernel does more than this sooner than NumPy
_BUDGET_BYTES = 1 << 30  # enough to lay out a large model's weights
_COST_OF_COMPUTING = 32  # a byte, in bytes moved
_MOST_EXPANDED = 64  # elements of a broadcast or an iota that may be written out in order to fold its user

_KNOWN = frozenset({Op.CONSTANT, Op.IOTA})
_MAY_BE_KNOWN = _KNOWN | {Op.BROADCAST}
_MOVES = (maps.MOVES | maps.CHOICES) - {Op.BROADCAST}
_FOLDED = [op for op in Op if (op.elementwise and op.row.exact) or op in _MOVES]

_budget = ContextVar("budget", default=_BUDGET_BYTES)
_MOST_REMEMBERED = 1 << 12
_small_folds: dict[tuple[Any, ...], Node] = {}  # programs repeat the same few, such as a threefry round's count


@rules.on(Op.CONSTANT)
def broadcast_splat(node: Node) -> Node | None:
    value = node.attrs["value"]
    if not value.ndim or not value.size:
        return None
    bits = value.reshape(-1).view(f"u{value.itemsize}")
    if bits[0] != bits[-1] or bits.min() != bits.max():
        return None
    return build.broadcast(build.constant(value.reshape(-1)[:1].reshape(())), node.dims)


def renew_budget() -> None:
    """For this thread's next pass: every folded value stays in memory until that ends."""
    _budget.set(_BUDGET_BYTES)


@rules.on(*_FOLDED, first=_MAY_BE_KNOWN, last=_MAY_BE_KNOWN)
def fold(node: Node) -> Node | None:
    if not _is_foldable(node) or node.shape.nbytes > _budget.get():
        return None
    _budget.set(_budget.get() - node.shape.nbytes * (1 if node.op in _MOVES else _COST_OF_COMPUTING))
    if any(x.shape.size > _MOST_EXPANDED for x in (node, *node.operands)):
        return build.constant(_value(node))
    if (known := _small_folds.get(key := _expression(node))) is None:
        if len(_small_folds) >= _MOST_REMEMBERED:
            _small_folds.clear()
        known = _small_folds[key] = build.constant(np.array(_value(node)))
    return known.with_operands(())  # a copy, to take this node's origin


def _expression(node: Node) -> tuple[Any, ...]:
    return node.op, node.dtype, node.dims, node.attrs_key, *map(_expression, node.operands)


def _is_foldable(node: Node) -> bool:
    for x in node.operands:
        if (x.operands[0] if x.op is Op.BROADCAST else x).op not in _KNOWN:
            return False
    if node.op not in _MOVES and node.shape.size > _MOST_COMPUTED:
        return False
    written = sum(x.shape.size for x in node.operands if x.op is Op.CONSTANT)
    if any(x.op is not Op.CONSTANT and x.shape.size > max(written, _MOST_EXPANDED) for x in node.operands):
        return False
    return node.shape.size <= max(2 * written, _MOST_EXPANDED)


def _value(node: Node) -> Any:
    from hlow.interpreter import evaluate_node  # many programs have nothing to fold

    return node.attrs["value"] if node.op is Op.CONSTANT else evaluate_node(node, [_value(x) for x in node.operands])
