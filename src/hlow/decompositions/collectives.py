"""Collectives, as a device that has no peers runs them."""

from __future__ import annotations

from hlow.errors import UnsupportedError
from hlow.ir import Node, Op, TupleShape, build

COLLECTIVES = (
    Op.ALL_GATHER,
    Op.ALL_REDUCE,
    Op.ALL_TO_ALL,
    Op.COLLECTIVE_BROADCAST,
    Op.COLLECTIVE_PERMUTE,
    Op.REDUCE_SCATTER,
)


def alone(node: Node) -> Node:
    """A group of one gets its own arrays back; a device that nobody sends to gets zeros."""
    groups = node.attrs.get("replica_groups") or node.attrs.get("source_target_pairs", ())
    is_permute = node.op is Op.COLLECTIVE_PERMUTE
    has_peers = any(map(any, groups)) if is_permute else any(len(group) > 1 for group in groups)
    splits_operands = node.op is Op.ALL_TO_ALL and not node.attrs["dimensions"] and len(node.operands) > 1
    if has_peers or splits_operands or list(node.type.leaves()) != [x.shape for x in node.operands]:
        remedy = "it needs the option replicas, which only hlow.compile, hlow run and hlow explain have"
        raise UnsupportedError(f"this {node.op} spans several devices; {remedy}", node.span)
    results = [build.full(x.shape, 0) if is_permute and not groups else x for x in node.operands]
    return build.tuple_of(results) if isinstance(node.type, TupleShape) else results[0]
