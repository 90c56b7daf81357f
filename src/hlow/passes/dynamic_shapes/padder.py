"""Carry sizes and faults through a program and its control flow. In XLA: DynamicPadder, DynamicDimensionInference."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hlow.errors import ShapeError, UnsupportedError
from hlow.ir import Computation, Dims, Node, Op, Shape, TupleShape, build, make
from hlow.ir.dtypes import S32
from hlow.passes.dynamic_shapes import movement, reductions, reshapes
from hlow.passes.dynamic_shapes.padded import Faults, Padded, rebuilt, refuse_dynamic, s32, static
from hlow.passes.dynamic_shapes.signature import DynamicSignature

Rule = Callable[..., Padded | list[Padded]]

# Each takes the node, the faults and the operands. These apply only where an operand has a dynamic axis.
_RULES: dict[Op, Rule] = {
    **{op: movement.elementwise for op in Op if op.elementwise or op is Op.MAP},
    Op.BROADCAST: movement.broadcast,
    Op.TRANSPOSE: movement.transpose,
    Op.REVERSE: movement.reverse,
    Op.SLICE: movement.sliced,
    Op.PAD: movement.pad,
    Op.CONCATENATE: movement.concatenate,
    Op.DYNAMIC_SLICE: movement.dynamic_slice,
    Op.DYNAMIC_UPDATE_SLICE: movement.dynamic_update_slice,
    Op.GATHER: movement.gather,
    Op.SCATTER: movement.scatter,
    Op.RESHAPE: reshapes.reshape,
    Op.REDUCE: reductions.reduce,
    Op.REDUCE_WINDOW: reductions.reduce_window,
    Op.SELECT_AND_SCATTER: reductions.select_and_scatter,
    Op.SORT: reductions.sort,
    Op.TOPK: reductions.top_k,
    Op.DOT: reductions.dot,
    Op.CONVOLUTION: reductions.convolution,
    Op.FFT: reductions.batched,
    Op.CHOLESKY: reductions.batched,
    Op.TRIANGULAR_SOLVE: reductions.batched,
    Op.BATCH_NORM_INFERENCE: reductions.batch_norm_inference,
}

# The ops and custom calls that exist only for dynamic shapes.
_SIZE_RULES: dict[Op | str, Rule] = {
    Op.GET_DIMENSION_SIZE: movement.get_dimension_size,
    Op.SET_DIMENSION_SIZE: movement.set_dimension_size,
    Op.DYNAMIC_RESHAPE: reshapes.dynamic_reshape,
    "PadToStatic": movement.pad_to_static,
    "SliceToDynamic": movement.slice_to_dynamic,
}


def _size_rule(node: Node) -> Rule | None:
    return _SIZE_RULES.get(node.attrs["custom_call_target"] if node.op is Op.CUSTOM_CALL else node.op)


def remove_dynamic_shapes(entry: Computation) -> tuple[Computation, DynamicSignature]:
    """The static form of a normalised entry, and how to call it."""
    inputs = [x.shape for x in entry.parameters]
    padder = _Padder()
    shapes = [static(x) for x in inputs] + [Shape(S32) for x in inputs for _ in x.dynamic]
    origins = [x.origin for x in entry.parameters] + [None] * len(shapes)
    parameters = [build.parameter(i, shape, origins[i]) for i, shape in enumerate(shapes)]
    body = padder.lower(entry, _unpacked(parameters, [x.dynamic for x in inputs]))
    axes = _axes_of(body.results)
    outputs = [Shape(x.array.dtype, x.array.dims, dynamic=dynamic) for x, dynamic in zip(body.results, axes)]
    root = build.tuple_of([*_packed(body.results, axes), body.fault or s32(0)])
    signature = DynamicSignature(tuple(inputs), tuple(outputs), tuple(padder.messages))
    return Computation(entry.name, parameters, root, body.effects), signature


def _axes_of(*alternatives: Sequence[Padded]) -> list[Dims]:
    """For each index into some lists of values, the axes that are dynamic in any of them."""
    return _joined(*([tuple(x.sizes) for x in values] for values in alternatives))


def _joined(*alternatives: Sequence[Dims]) -> list[Dims]:
    return [tuple(sorted(set().union(*axes))) for axes in zip(*alternatives)]


def _packed(values: Sequence[Padded], axes: Sequence[Dims]) -> list[Node]:
    """The arrays, and then the sizes of these axes."""
    return [x.array for x in values] + [x.size(d) for x, dynamic in zip(values, axes) for d in dynamic]


def _unpacked(nodes: Sequence[Node], axes: Sequence[Dims]) -> list[Padded]:
    sizes = iter(nodes[len(axes) :])
    return [Padded(x, {d: next(sizes) for d in dynamic}) for x, dynamic in zip(nodes, axes)]


class _Lowered(NamedTuple):
    results: list[Padded]
    fault: Node | None
    effects: list[Node]


class _Padder:
    def __init__(self) -> None:
        self.messages: dict[str, int] = {}  # the code of each fault
        self.loop_axes: dict[Node, list[Dims]] = {}  # found so far, so that an inner loop does not start afresh

    def lower(self, computation: Computation, arguments: Sequence[Padded]) -> _Lowered:
        """The computation's nodes, rebuilt on `arguments`. Each node's value is the list of its arrays."""
        values = {parameter: [x] for parameter, x in zip(computation.parameters, arguments)}
        faults, effects = Faults(self.messages), []
        for node in computation.nodes[len(arguments) :]:
            if node.op is Op.GET_TUPLE_ELEMENT:
                values[node] = [values[node.operands[0]][node.attrs["index"]]]
                continue
            operands = [x for operand in node.operands for x in values[operand]]
            if node.op in (Op.TUPLE, Op.OPT_BARRIER):
                values[node] = operands
            elif rule := _size_rule(node) or (any(x.sizes for x in operands) and _RULES.get(node.op)):
                result = rule(_checked(node), faults, *operands)
                values[node] = result if isinstance(result, list) else [result]
            else:
                lower = {Op.LOOP: self.loop, Op.SWITCH: self.switch}.get(node.op, _static_only)
                new, axes = lower(node, faults, operands)
                values[node] = _unpacked(build.elements(new), axes)
                effects.append(new)
        return _Lowered(values[computation.root], faults.code, [x for x in effects if x.has_effects])

    def switch(self, node: Node, faults: Faults, operands: list[Padded]) -> tuple[Node, list[Dims]]:
        given, old = _axes_of(operands[1:]), node.attrs["branch_computations"]
        packed = _packed(operands[1:], given)
        parameters = [build.parameters_like(packed) for _ in old]
        arms = [self.lower(branch, _unpacked(each, given)) for branch, each in zip(old, parameters)]
        axes, may_fault = _axes_of(*[arm.results for arm in arms]), any(arm.fault for arm in arms)
        codes = [[arm.fault or s32(0)] if may_fault else [] for arm in arms]
        roots = [build.tuple_of(_packed(arm.results, axes) + code) for arm, code in zip(arms, codes)]
        branches = [
            Computation(b.name, each, root, arm.effects) for b, each, root, arm in zip(old, parameters, roots, arms)
        ]
        new = make(Op.SWITCH, operands[0].array, *packed, branch_computations=branches, origin=node.origin)
        if may_fault:
            faults.include(build.elements(new)[-1])
        return new, axes

    def loop(self, node: Node, faults: Faults, operands: list[Padded]) -> tuple[Node, list[Dims]]:
        """The state gains its sizes and a fault code. A fault stops the loop, which a clamped size might not."""
        count, old_body, old_test = len(list(node.type.leaves())), node.attrs["body"], node.attrs["condition"]
        state, fixed, fixed_axes = operands[:count], operands[count:], _axes_of(operands[count:])
        invariants = _packed(fixed, fixed_axes)
        axes = _joined(_axes_of(state), self.loop_axes.get(node, [()] * count))

        def lowered(computation: Computation, variables: Sequence[Node], constants: Sequence[Node]) -> _Lowered:
            return self.lower(computation, _unpacked(variables, axes) + _unpacked(constants, fixed_axes))

        while True:  # until every axis that some iteration makes dynamic is known
            initial = [*_packed(state, axes), faults.code or s32(0)]
            parameters, end = build.parameters_like(initial + invariants), len(initial)
            body, test = (lowered(each, parameters[:end], parameters[end:]) for each in (old_body, old_test))
            self.loop_axes[node] = _joined(axes, _axes_of(body.results))
            if self.loop_axes[node] == axes:
                break
            axes = self.loop_axes[node]
        goes_on = test.results[0].array & (parameters[end - 1] | (test.fault or 0)).eq(0)
        root = build.tuple_of([*_packed(body.results, axes), body.fault or s32(0)])
        condition = Computation(old_test.name, parameters, goes_on, test.effects)
        step = Computation(old_body.name, parameters, root, body.effects)
        new = make(Op.LOOP, *initial, *invariants, condition=condition, body=step, origin=node.origin)
        faults.include(build.elements(new)[-1])
        if test.fault:  # a condition returns only its pred, so find its fault again from the last state
            faults.include(lowered(old_test, build.elements(new), invariants).fault or s32(0))
        return new, axes


def _checked(node: Node) -> Node:
    if max(_counts(node), default=0) > S32.max:
        raise UnsupportedError(f"dynamic sizes are s32, and this {node.op} counts beyond 2^31 - 1", node.span)
    if node.op is Op.CUSTOM_CALL:  # no shape rule has looked at these two
        sides = [x.type for x in node.operands], list(node.type.leaves())
        alone, with_sizes = sides if node.attrs["custom_call_target"] == "PadToStatic" else sides[::-1]
        if len(alone) != 1 or with_sizes != [x for a in alone[0].leaves() for x in (a, *[Shape(S32)] * a.rank)]:
            found = TupleShape(tuple(with_sizes))
            raise ShapeError(f"expected an array and an s32[] size for each of its axes, not {found}", node.span)
    return node


def _counts(node: Node) -> Iterator[int]:
    """Bounds on the numbers that a node's rule computes with."""
    shapes = [shape for x in (node, *node.operands) for shape in x.type.leaves()]
    longest = max((n for shape in shapes for n in shape.dims), default=0)
    yield max(longest, node.shape.size) if node.op in (Op.RESHAPE, Op.DYNAMIC_RESHAPE) else longest
    yield from (longest + stride for _, _, stride in node.attrs.get("slice", ()))
    yield from (abs(low) + abs(high) + longest * gap for low, high, gap in node.attrs.get("padding", ()))
    for w in node.attrs.get("window", ()):
        yield max(abs(w.low) + abs(w.high) + longest * w.base_dilation, w.size * w.window_dilation, w.stride)


def _static_only(node: Node, faults: Faults, operands: list[Padded]) -> tuple[Node, list[Dims]]:
    for x in operands:
        refuse_dynamic(node.attrs["request"].root if node.op is Op.HOST_CALL else node, x, x.sizes)
    return rebuilt(node, [x.array for x in operands]), [() for _ in node.type.leaves()]
