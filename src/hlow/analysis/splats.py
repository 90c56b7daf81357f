"""Recognising a splat: a constant with one value in every element."""

from __future__ import annotations

from typing import Any

from hlow.ir import Node, Op

MAY_SPLAT = (Op.CONSTANT, Op.BROADCAST)


def splat_value(node: Node) -> Any:
    """The number in every element, as a NumPy scalar, or None if there is no such constant."""
    if node.op is Op.BROADCAST:
        node = node.operands[0]
    return node.attrs["value"][()] if node.op is Op.CONSTANT and not node.dims else None
