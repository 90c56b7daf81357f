"""What may fuse into a dot: the producers of its operands, and whether it can join a row pipeline."""

from __future__ import annotations

from hlow.analysis.matmuls import Dot, has_many_axes, minor_axis
from hlow.ir import Node, Op

_ONE_BLOCK = 256  # rows or columns; an operand is read once for each block of the other's


def fused_operands(node: Node) -> tuple[int, ...]:
    """The operands that are read about once, so that their producers can run as they are packed."""
    if node.op is not Op.DOT:
        return ()
    dot = Dot(node)
    # A transpose that `lower_dots` has left is there so that the operand need not be packed.
    return tuple(
        i
        for i, (x, others) in enumerate(zip(node.operands, (dot.columns, dot.rows)))
        if others <= _ONE_BLOCK and (x.op is not Op.TRANSPOSE or is_view(x))
    )


def is_view(node: Node) -> bool:
    """Whether a dot reads through this instruction at no cost, however often: it leaves neighbours side by side."""
    minor = minor_axis(node.dims) if node.op in (Op.TRANSPOSE, Op.SLICE) else -1
    match node.op:
        case Op.TRANSPOSE:
            keeps_minor = minor < 0 or node.attrs["dimensions"][minor] == minor_axis(node.operands[0].dims)
            return bool(keeps_minor and not has_many_axes(node))
        case Op.SLICE:
            return bool(minor < 0 or node.attrs["slice"][minor].stride == 1)
    return node.op in (Op.RESHAPE, Op.DYNAMIC_SLICE)


def pipeline_rows(node: Node) -> int:
    """How many rows of the result can be made a few at a time, with no packing repeated; or 0."""
    if node.op is not Op.DOT:
        return 0
    dot = Dot(node)
    in_place = dot.lhs.is_contracting_last and minor_axis(dot.rhs.node.dims) in dot.rhs.free
    return dot.batches * dot.rows if in_place and has_short_side(dot) else 0


def has_short_side(dot: Dot) -> bool:
    """A right operand that is large both ways needs blocking for the cache, over many rows at once."""
    return min(dot.depth, dot.columns) <= (_ONE_BLOCK if dot.batches > 1 else _ONE_BLOCK // 2)
