"""Nested computations with more than elementwise ops: reducers, comparators and combiners, run a lane at a time."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.codegen.protocol import ElementGenerator
from hlow.errors import UnsupportedError
from hlow.ir import Computation, Node, Op
from hlow.llvm.builder import Variables
from hlow.llvm.values import Value


def lane_by_lane(e: ElementGenerator, computation: Computation, arguments: Sequence[Value]) -> list[Value]:
    k, lanes = e.k, max(value.lanes for value in arguments)
    results = [k.variable(k.poison(shape.dtype, lanes)) for shape in computation.result_shape.leaves()]
    with k.loop(0, lanes) as lane:
        for result, value in zip(results, e.call(computation, [x.lane(lane) for x in arguments])):
            result.set(result.get().with_lane(lane, value))
    return [result.get() for result in results]


def emit_control_flow(e: ElementGenerator, node: Node) -> list[Value]:
    """A loop or a switch on scalars."""
    if node.has_effects or any(shape.rank for x in (node, *node.operands) for shape in x.type.leaves()):
        message = "control flow inside a reducer, comparator or combiner can only pass scalars, with no side effects"
        raise UnsupportedError(message, node.span)
    k, operands = e.k, [e(x, ()) for x in node.operands]
    results = list(node.type.leaves())
    if node.op is Op.LOOP:
        state = Variables(k, operands[: len(results)])
        with k.repeat() as leave_if:
            current = state.get() + operands[len(results) :]
            leave_if(~e.call(node.attrs["condition"], current)[0])
            state.set(e.call(node.attrs["body"], current))
    else:
        state = Variables(k, [k.poison(shape.dtype) for shape in results])
        branches, (which, *arguments) = node.attrs["branch_computations"], operands
        which = k.select((which < 0) | (which >= len(branches)), len(branches) - 1, which)
        for i, branch in enumerate(branches):
            with k.when(which.eq(i)):
                state.set(e.call(branch, arguments))
    return state.get()
