"""Expanders for map and scan: whole-array ops where their bodies allow, and otherwise loops. In XLA: MapInliner."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.ir import Computation, Node, Op, Shape, build, make
from hlow.ir.dtypes import S32, S64
from hlow.ir.shapes import other_axes
from hlow.ir.slices import take, with_axis, with_window_at


def _as_loop(
    step: Computation, inputs: Sequence[Node], carries: Sequence[Node], outputs: Sequence[Shape], axis: int, back: bool
) -> list[Node]:
    """Run `step` on each slice of the inputs along `axis`, and on the carries. Give the outputs, then the carries."""
    length = inputs[0].dims[axis]
    state = [*(build.full(shape, 0) for shape in outputs), *carries]
    if length == 0:
        return state
    operands = [build.constant(0, S32 if length <= S32.max else S64), *state, *inputs]
    parameters = build.parameters_like(operands)
    count, stacks = parameters[0], parameters[1 : 1 + len(outputs)]
    at = length - 1 - count if back else count
    slices = [take(x, axis, at) for x in parameters[1 + len(state) :]]
    inlined = build.substitute(step, dict(zip(step.parameters, slices + parameters[1 + len(outputs) :])))
    results = build.elements(inlined[step.root])
    stacks = [with_window_at(stack, axis, at, with_axis(y, axis)) for stack, y in zip(stacks, results)]
    root = build.tuple_of([count + 1, *stacks, *results[len(outputs) :]])
    body = Computation(step.name, parameters, root, [inlined[x] for x in step.effects])
    condition = build.trace("condition", body.parameter_shapes, lambda count, *_: count < length)
    return build.elements(make(Op.LOOP, *operands, condition=condition, body=body))[1:]


def mapped(node: Node) -> Node:
    function, size = node.attrs["to_apply"], node.shape.size
    if results := build.inline_elementwise(function, node.operands):
        return results[0]
    flat = [build.reshape(x, [size]) for x in node.operands]
    return build.reshape(_as_loop(function, flat, [], [Shape(node.dtype, [size])], 0, back=False)[0], node.dims)


def _as_cumulative(node: Node) -> list[Node] | None:
    """A scan whose one output is its one carry, which a known monoid updates."""
    step, (axis,), back = node.attrs["to_apply"], node.attrs["dimensions"], node.attrs["is_reverse"]
    combined = step.results[0]
    if step.results != (combined, combined) or node.attrs["num_carries"] != 1 or len(node.operands) != 2:
        return None
    (x, initial), op = node.operands, combined.op
    if set(combined.operands) != set(step.parameters) or step.effects or not x.dims[axis]:
        return None
    identity = build.identity_of(op, x.dtype)
    if identity is None or x.dtype.is_narrow_float:  # a narrow carry rounds at every step
        return None
    start, combiner = build.constant(identity, x.dtype), build.combiner(op, x.dtype)
    running = make(Op.CUMULATIVE, x, start, dimensions=(axis,), is_reverse=back, to_apply=combiner)
    running = build.broadcast(initial, x.dims, other_axes(len(x.dims), [axis])).apply(op, running)
    last = 0 if back else x.dims[axis] - 1
    return [running, take(running, axis, last)]


def scan(node: Node) -> Node:
    carried, shapes = node.attrs["num_carries"], list(node.type.leaves())
    split = len(node.operands) - carried
    results = _as_cumulative(node) or _as_loop(
        node.attrs["to_apply"],
        node.operands[:split],
        node.operands[split:],
        shapes[: len(shapes) - carried],
        node.attrs["dimensions"][0],
        node.attrs["is_reverse"],
    )
    return build.tuple_unless_one(results)
