"""The evaluator, which runs computations: dispatch, control flow and side effects. In XLA: HloEvaluator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hlow.errors import UnsupportedError
from hlow.interpreter import elementwise, movement
from hlow.interpreter.values import Value, tuple_unless_one
from hlow.ir import Computation, DType, Node, Op, build
from hlow.ir.host_calls import CallSite, HostServices, laid_out, request_for
from hlow.ir.records import NamedTuple
from hlow.ir.trees import Array, flatten, map_leaves, unflatten
from hlow.system import cancellation

Function = Callable[..., Value]
Wrapper = Callable[[Node, Function], Function]

# Each takes its operands, then its attributes by name. A computation among them arrives as a `Lanewise`.
_FUNCTIONS: dict[Op, Function] = {
    Op.CONSTANT: lambda value: value,
    Op.TUPLE: lambda *values: values,
    Op.GET_TUPLE_ELEMENT: lambda values, index: values[index],
    Op.COPY: lambda x: x,
    Op.OPT_BARRIER: lambda x: x,
    Op.ADD_DEPENDENCY: lambda x, token: x,
    Op.AFTER_ALL: lambda *tokens: None,
    Op.REPLICA_ID: lambda: np.zeros((), np.uint32),
    Op.PARTITION_ID: lambda: np.zeros((), np.uint32),
    Op.GET_DIMENSION_SIZE: lambda x, dimensions: np.array(x.shape[dimensions[0]], np.int32),
    Op.MAP: lambda *arrays, dimensions, to_apply: to_apply(*arrays)[0],
    Op.TRANSPOSE: lambda x, dimensions: x.transpose(dimensions),
    Op.REVERSE: lambda x, dimensions: np.asarray(np.flip(x, dimensions)),
    Op.SLICE: movement.sliced,
    Op.PAD: movement.pad,
    Op.CONCATENATE: lambda *parts, dimensions: np.concatenate(parts, dimensions[0]),
    Op.DYNAMIC_SLICE: movement.dynamic_slice,
    Op.DYNAMIC_UPDATE_SLICE: movement.dynamic_update_slice,
}

# These take the result's shape too.
_SHAPED_FUNCTIONS: dict[Op, Function] = {
    Op.IOTA: movement.iota,
    Op.BROADCAST: movement.broadcast,
    Op.RESHAPE: lambda x, result, inferred_dimension: x.reshape(result.dims),
    Op.GATHER: movement.gather,
}


def evaluate(computation: Computation, arguments: Sequence[Value], host: HostServices | None = None) -> Value:
    """The result of a computation. It may share memory with the arguments and the constants, and be read-only."""
    with np.errstate(all="ignore"):
        return _Evaluator(host).run(computation, *map_leaves(np.asarray, tuple(arguments)))


def evaluate_node(node: Node, operands: Sequence[Value], host: HostServices | None = None) -> Value:
    """The result of one instruction."""
    with np.errstate(all="ignore"):
        return _Evaluator(host).function_of(node)(*map_leaves(np.asarray, tuple(operands)))


def prepare(entry: Computation, host: HostServices, wrapper: Wrapper | None = None) -> Function:
    """A computation as a function to call many times. What cannot run is refused now, even in a branch not taken.

    `wrapper` may put another function in the place of each instruction's.
    """
    evaluator = _Evaluator(host, wrapper)
    for computation in entry.call_graph():
        evaluator.schedule_of(computation)
    return np.errstate(all="ignore")(partial(evaluator.run, entry))


class _Instruction(NamedTuple):
    node: Node
    function: Function
    last_uses: list[Node]


class _Evaluator:
    def __init__(self, host: HostServices | None, wrapper: Wrapper | None = None) -> None:
        self.host = host or HostServices()
        self.wrapper = wrapper
        self.schedules: dict[int, tuple[Computation, list[_Instruction]]] = {}  # held, so that no id is reused

    def run(self, computation: Computation, *arguments: Value) -> Value:
        values = dict(zip(computation.parameters, arguments, strict=True))
        for node, function, last_uses in self.schedule_of(computation):
            values[node] = function(*[values[x] for x in node.operands])
            for operand in last_uses:
                del values[operand]
        return values[computation.root]

    def schedule_of(self, computation: Computation) -> list[_Instruction]:
        if id(computation) not in self.schedules:
            schedule = [_Instruction(x, self.function_of(x), []) for x in computation.nodes if x.op is not Op.PARAMETER]
            if self.wrapper:
                schedule = [each._replace(function=self.wrapper(each.node, each.function)) for each in schedule]
            for operand, last in {x: each for each in schedule for x in each.node.operands}.items():
                if operand is not computation.root:
                    last.last_uses.append(operand)
            self.schedules[id(computation)] = computation, schedule
        return self.schedules[id(computation)][1]

    def function_of(self, node: Node) -> Function:
        """The function from an instruction's operands to its value."""
        op, attrs = node.op, node.attrs
        if _is_plain_elementwise(op):
            return elementwise.function_of(node)
        if function := self.from_tables(node, _FUNCTIONS, _SHAPED_FUNCTIONS):
            return function
        from hlow.interpreter.costly_ops import DECOMPOSITIONS, FUNCTIONS, SHAPED_FUNCTIONS

        if op in DECOMPOSITIONS and (function := self.decomposed(node, DECOMPOSITIONS[op])):
            return function
        if function := self.from_tables(node, FUNCTIONS, SHAPED_FUNCTIONS):
            return function
        match op:
            case Op.CALL | Op.FUSION:
                return partial(self.run, *node.callees)
            case Op.WHILE:
                return partial(self.while_loop, **attrs)
            case Op.LOOP:
                return partial(self.flat_loop, **attrs)
            case Op.CONDITIONAL | Op.SWITCH:
                return partial(self.branch, node)
            case Op.SCAN:
                return partial(self.scan, node)
            case Op.CUSTOM_CALL | Op.INFEED | Op.OUTFEED | Op.HOST_CALL:
                request = attrs["request"] if op is Op.HOST_CALL else request_for(node)
                return partial(_call_host, node, self.host.bind(request))
            case Op.RNG_GET_AND_UPDATE_STATE:
                return partial(self.host.advance_rng, **attrs)
            case Op.CHOLESKY | Op.TRIANGULAR_SOLVE | Op.LIBRARY_CALL:
                from hlow.interpreter.linalg import evaluate_linalg  # it imports SciPy, which is slow

                return lambda *operands: evaluate_linalg(node, operands)
        raise UnsupportedError(f"{op} has a meaning only once dynamic shapes are removed", node.span)

    def from_tables(self, node: Node, plain: dict[Op, Function], shaped: dict[Op, Function]) -> Function | None:
        if node.op in plain:
            callees = {name: _Lanewise(self, node.attrs[name]) for name in node.op.callee_attrs}
            return partial(plain[node.op], **{**node.attrs, **callees})
        return partial(shaped[node.op], result=node.type, **node.attrs) if node.op in shaped else None

    def decomposed(self, node: Node, decomposition: Callable[[Node], Node | None]) -> Function | None:
        parameters = build.parameters_like(node.operands)
        root = decomposition(node.with_operands(parameters))
        return None if root is None else partial(self.run, Computation(node.op.text, parameters, root))

    def while_loop(self, state: Value, *, condition: Computation, body: Computation) -> Value:
        while self.run(condition, state):
            cancellation.check()
            state = self.run(body, state)
        return state

    def flat_loop(self, *operands: Array, condition: Computation, body: Computation, trip_count: int) -> Value:
        count = len(list(body.result_shape.leaves()))
        while self.run(condition, *operands):
            cancellation.check()
            operands = (*self.run(body, *operands), *operands[count:])
        return operands[:count]

    def branch(self, node: Node, which: Array, *operands: Value) -> Value:
        branches = node.attrs["branch_computations"]
        chosen = int(not which) if node.operands[0].dtype is DType.PRED else int(which)
        chosen = chosen if 0 <= chosen < len(branches) else -1
        return self.run(branches[chosen], *(operands if node.op is Op.SWITCH else [operands[chosen]]))

    def scan(self, node: Node, *operands: Array) -> Value:
        (axis,), count = node.attrs["dimensions"], node.attrs["num_carries"]
        inputs, carries = operands[: len(operands) - count], operands[len(operands) - count :]
        shapes = list(node.type.leaves())
        outputs = [np.empty(shape.dims, shape.dtype.numpy) for shape in shapes[: len(shapes) - count]]
        for i in range(inputs[0].shape[axis])[:: -1 if node.attrs["is_reverse"] else 1]:
            at: Any = (*[slice(None)] * axis, i, ...)
            results = flatten(self.run(node.attrs["to_apply"], *[x[at] for x in inputs], *carries))
            for output, result in zip(outputs, results):
                output[at] = result
            carries = tuple(results[len(outputs) :])
        return tuple_unless_one([*outputs, *carries])


def _call_host(node: Node, site: CallSite, *operands: Value) -> Value:
    # A pass has already put a HOST_CALL's arrays in their layouts.
    shapes = [*(x.shape for x in node.operands), *node.type.leaves()] if node.op is Op.HOST_CALL else site.shapes
    buffers = site.new_buffers()
    arrays = list(map(laid_out, shapes, buffers))
    for array, operand in zip(arrays, flatten(operands)):
        array[...] = operand
    site.call_on_new(buffers)
    return unflatten(node.type, arrays[len(site.operands) :])


class _Lanewise:
    """A computation on scalars, run on whole arrays if it is all elementwise, and else on one element at a time."""

    def __init__(self, evaluator: _Evaluator, computation: Computation) -> None:
        self.evaluator = evaluator
        self.computation = computation
        self.takes_arrays = _is_elementwise(computation)

    def __call__(self, *arrays: Array) -> list[Array]:
        dims = arrays[0].shape
        if self.takes_arrays:
            results = flatten(self.evaluator.run(self.computation, *arrays))
            return [x if x.shape == dims else np.broadcast_to(x, dims) for x in results]
        outputs = [np.empty(dims, shape.dtype.numpy) for shape in self.computation.result_shape.leaves()]
        for at in np.ndindex(dims):
            lane = self.evaluator.run(self.computation, *[x[(*at, ...)] for x in arrays])
            for output, result in zip(outputs, flatten(lane)):
                output[at] = result
        return outputs


def _is_plain_elementwise(op: Op) -> bool:
    return op.elementwise and op is not Op.STOCHASTIC_CONVERT  # which has a decomposition


def _is_elementwise(computation: Computation) -> bool:
    plumbing = (Op.PARAMETER, Op.CONSTANT, Op.TUPLE, Op.GET_TUPLE_ELEMENT, Op.COPY, Op.CALL, Op.FUSION)
    return all(
        (node.op in plumbing or _is_plain_elementwise(node.op))
        and not any(shape.rank for shape in node.type.leaves())
        and all(map(_is_elementwise, node.callees))
        for node in computation.nodes
    )
