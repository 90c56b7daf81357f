"""Recognising what a reducer does."""

from __future__ import annotations

from hlow.ir import Computation, Op, build


def is_elementwise(computation: Computation) -> bool:
    """Whether a reducer, comparator or combiner works as well on vectors as on scalars."""
    return all(node.op.elementwise or node.op in (Op.PARAMETER, Op.CONSTANT, Op.TUPLE) for node in computation.nodes)


def sole_op(reducer: Computation) -> Op | None:
    """The op that a reducer of one array applies to its two parameters, if that is all that it does."""
    is_plain = reducer.root.op.elementwise and set(reducer.root.operands) == set(reducer.parameters)
    return reducer.root.op if is_plain else None


def monoid_ops(reducer: Computation) -> tuple[Op, ...] | None:
    """The op that combines each pair of parameters, if each is one commutative op with a known identity."""
    count = len(reducer.results)
    for i, result in enumerate(reducer.results):
        pair = {reducer.parameters[i], reducer.parameters[count + i]}
        if set(result.operands) != pair or build.identity_of(result.op, result.dtype) is None:
            return None
    return tuple(result.op for result in reducer.results)
