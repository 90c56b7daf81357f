"""Stop a run at the first NaN that is made from operands with none.

Before:
    y = f32[8] log(x)
After:
    y = f32[8] log(x)
    () switch(any(y != y & x == x)), branch_computations={nothing, report}

Each loop gains a counter, and passes those of the loops around it inwards, for the report to give.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from hlow.indexing import maps
from hlow.ir import Computation, DType, Node, Op, Shape, TupleShape, build, make
from hlow.ir.attributes import Config
from hlow.ir.host_calls import TRAP_TARGET, request_for
from hlow.ir.rewrite import Rebuilder

_COUNTER = Shape(DType.S64)
_PLUMBING = {Op.PARAMETER, Op.CONSTANT, Op.TUPLE, Op.GET_TUPLE_ELEMENT, Op.OPT_BARRIER, Op.SELECT, Op.IOTA}
_MAKE_NONE = _PLUMBING | maps.MOVES | maps.CHOICES


def trap_nans(entry: Computation) -> Computation:
    """`entry` must be normalised."""
    return _checked(entry, 0)


def _checked(old: Computation, depth: int, *, is_body: bool = False) -> Computation:
    """With `depth` counters ahead of its parameters, the innermost loop's last. A body returns them too."""
    counters = [build.parameter(i, _COUNTER) for i in range(depth)]
    new = Rebuilder(old)
    new.update({x: build.parameter(depth + i, x.type, x.origin) for i, x in enumerate(old.parameters)})
    parameters, effects = [*counters, *new.values()], []
    for node in old.nodes:
        if node.op is Op.PARAMETER:
            continue
        operands = [new[x] for x in node.operands]
        if node.op is Op.LOOP:
            loop = _loop(node, operands, counters)
            new[node] = build.tuple_of(build.elements(loop)[depth + 1 :])
            effects.append(loop)
        elif node.op is Op.SWITCH:
            branches = [_checked(branch, depth) for branch in node.callees]
            new[node] = make(
                Op.SWITCH, operands[0], *counters, *operands[1:], branch_computations=branches, origin=node.origin
            )
            effects.append(new[node])
        else:
            new[node] = new.on_new_operands(node)
            if node.op not in _MAKE_NONE:
                effects += [new[node], *_checks(new[node], counters)]
    root = build.tuple_of([*counters[:-1], counters[-1] + 1, *new[old.root].operands]) if is_body else new[old.root]
    return Computation(old.name, parameters, root, effects)


def _loop(node: Node, state: Sequence[Node], counters: Sequence[Node]) -> Node:
    condition = _checked(node.attrs["condition"], len(counters) + 1)
    body = _checked(node.attrs["body"], len(counters) + 1, is_body=True)
    return make(Op.LOOP, *counters, build.full(_COUNTER, 0), *state, condition=condition, body=body, origin=node.origin)


def _checks(node: Node, counters: Sequence[Node]) -> list[Node]:
    """An elementwise op is judged element by element; any other is excused by a NaN anywhere in its operands."""
    if not (made := _nans(build.elements(node))):
        return []
    given = _nans(node.operands)
    if not node.op.elementwise or any(x.dims != made[0].dims for x in given):
        made, given = [functools.reduce(operator.or_, map(_any, made))], list(map(_any, given))
    is_new = _any(functools.reduce(operator.and_, [~x for x in given], made[0]))
    branches = [build.trace("nothing", [_COUNTER] * len(counters), lambda *_: []), _reporter(node, len(counters))]
    return [make(Op.SWITCH, build.convert(is_new, DType.S32), *counters, branch_computations=branches)]


def _nans(values: Sequence[Node]) -> list[Node]:
    return [x.ne(x) for x in values if (x.dtype.is_float or x.dtype.is_complex) and x.shape.size]


def _any(mask: Node) -> Node:
    return build.reduce(Op.OR, mask, range(len(mask.dims))) if mask.dims else mask


def _reporter(node: Node, depth: int) -> Computation:
    origin, counters = node.origin, [build.parameter(i, _COUNTER) for i in range(depth)]
    name = f"%{origin.name} = " if origin and origin.name else ""
    source = f" (from {origin.source_file}:{origin.source_line})" if origin and origin.source_file else ""
    # The place keeps alike instructions' reports from counting as equal.
    items = ("what", f"{name}{node.type} {node.op}{source}"), ("place", node.span.start if node.span else 0)
    nothing = TupleShape(())
    attrs: dict[str, Any] = {"custom_call_has_side_effect": True, "backend_config": Config("{}", items)}
    request = request_for(
        make(Op.CUSTOM_CALL, *counters, shape=nothing, origin=origin, custom_call_target=TRAP_TARGET, **attrs)
    )
    call = make(Op.HOST_CALL, *counters, shape=nothing, origin=origin, request=request)
    return Computation("report", counters, build.tuple_of([]), [call])
