"""The SPMD partitioner's walk over a module: constraints, tuples, calls and control flow. In XLA: SpmdPartitioner.

Before, on two devices:
    x = f32[8,4] custom-call(p), custom_call_target="Sharding", sharding={devices=[2,1]0,1}
    y = f32[4] reduce(x, zero), dimensions={0}, to_apply=add
After:
    t = f32[4] reduce(p, zero), dimensions={0}, to_apply=add     // p is f32[4,4]
    y = f32[4] all-reduce(t), to_apply=add

An instruction gets the sharding that a constraint on it asks for, or else one that follows from its operands'. So any
program can be partitioned as it stands, and one that Shardy has propagated shardings through keeps Shardy's choices.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hlow.decompositions.collectives import COLLECTIVES
from hlow.decompositions.custom_calls.registry import decomposition_for, mark
from hlow.errors import ShapeError, UnsupportedError
from hlow.ir import AnyShape, Computation, Module, Node, Op, Origin, Shape, TupleShape, build, make
from hlow.ir.sharding import CONSTRAINT, FULL_TO_SHARD, MARKS, WHOLE, MeshAxis, Sharding, are_independent, joined
from hlow.passes.sharding.spmd.instructions import last_resort, partition_instruction
from hlow.passes.sharding.spmd.shards import Partition, Shard
from hlow.passes.sharding.spmd.wishes import Wishes, target_of

# A value that may be a tuple is a list of values, with a `Shard` for each array or token. A layout has its `Sharding`s.
Value = Any
Layout = Any
# Partitions a custom call that only its owner understands, given the shardings wanted for its results; or gives None.
CustomRule = Callable[["Scope", Node, Sequence[Shard], Sequence[Sharding | None]], Sequence[Shard] | None]

_VARYING = frozenset([*COLLECTIVES, Op.PARTITION_ID])
_DRAWS = Op.RNG, Op.RNG_GET_AND_UPDATE_STATE  # they give each partition other numbers
_OPEN_DIMS = re.compile(r"unspecified_dims=\[([0-9,]*)\]")


def partition(module: Module, custom_rule: CustomRule | None = None) -> Module:
    """The program of one partition, which takes and gives that partition's shards."""
    if module.specialize:
        raise UnsupportedError("a program on several devices needs fixed sizes")
    partitioner, entry = _Partitioner(module, custom_rule), module.entry
    layouts = [_completed(x.type, partitioner.wishes.of(entry, x)) for x in entry.parameters]
    scope = Scope(partitioner, entry, layouts)
    result = _mapped(scope.as_output, scope.result)
    partitioning = module.partitioning._replace(
        is_automatic=False, inputs=tuple(_leaves(layouts)), outputs=tuple(x.sharding for x in _leaves(result))
    )
    return replace(module, entry=scope.finish(result), aliases=(), partitioning=partitioning)


def has_manual_parts(module: Module) -> bool:
    """Then it has no meaning on one device."""
    return any(target_of(node) in MARKS[1:] for computation in module.computations() for node in computation.nodes)


class _Partitioner:
    def __init__(self, module: Module, custom_rule: CustomRule | None) -> None:
        self.partitioning, self.custom_rule, self.wishes = module.partitioning, custom_rule, Wishes()
        self.every = joined(MeshAxis(range(module.partitioning.partitions)))
        self._functions: dict[tuple[Any, ...], tuple[Computation, Computation, Layout]] = {}
        self._kinds: dict[int, tuple[Computation, bool, bool]] = {}

    def function(self, callee: Computation, layouts: Sequence[Layout], manual: MeshAxis) -> tuple[Computation, Layout]:
        """A callee for arguments that are laid out so, and how its result is."""
        key = id(callee), tuple(_leaves(list(layouts))), manual
        if key not in self._functions:
            scope = Scope(self, callee, layouts, manual)
            self._functions[key] = callee, scope.finish(scope.result), _layout(scope.result)
        return self._functions[key][1:]

    def kinds(self, node: Node) -> tuple[bool, bool]:
        """Whether it or its callees need partitioning even on whole arrays, and whether they tell partitions apart."""
        is_marked = node.op is Op.CUSTOM_CALL and (node.attrs["sharding"] is not None or self.custom_rule is not None)
        is_marked |= node.op in _DRAWS
        varies = node.op in _VARYING
        for callee in node.callees:
            if id(callee) not in self._kinds:
                marked, varying = zip(*map(self.kinds, callee.nodes))
                self._kinds[id(callee)] = callee, any(marked), any(varying)
            is_marked |= self._kinds[id(callee)][1]
            varies |= self._kinds[id(callee)][2]
        return is_marked, varies


class Scope:
    """One computation, partitioned for one layout of its parameters."""

    def __init__(
        self, partitioner: _Partitioner, old: Computation, layouts: Sequence[Layout], manual: MeshAxis = WHOLE
    ) -> None:
        self.partitioner, self.old, self.partition = partitioner, old, Partition(partitioner.partitioning)
        self.manual = joined(manual, *{x.manual for x in _leaves(list(layouts))})  # as its caller and arguments are
        self.effects: list[Node] = []
        self.parameters = [
            build.parameter(i, _local_type(x.type, layout), x.origin)
            for i, (x, layout) in enumerate(zip(old.parameters, layouts))
        ]
        values = {x: _unpacked(new, x.type, layout) for x, new, layout in zip(old.parameters, self.parameters, layouts)}
        for node in old.nodes[len(values) :]:
            self.partition.origin = origin = node.origin or Origin()
            values[node] = self._visit(node, [values[x] for x in node.operands])
            _stamp([x.local for x in _leaves(values[node])], origin)
        self.result: Value = values[old.root]

    def finish(self, result: Value) -> Computation:
        return Computation(self.old.name, self.parameters, _packed(result), self.effects)

    def laid_out(self, value: Value, layout: Layout, why: str) -> Value:
        return _mapped(lambda x, sharding: self.partition.resharded(x, _possible(sharding, x), why), value, layout)

    def as_output(self, x: Shard) -> Shard:
        """A caller is never given padding."""
        even = tuple(WHOLE if n % axis.size else axis for n, axis in zip(x.shape.dims, x.sharding.dims))
        return self.partition.resharded(x, x.sharding._replace(dims=even), "a result with uneven shards")

    def call(self, callee: Computation, operands: Sequence[Value]) -> Value:
        new, layout = self.partitioner.function(callee, list(map(_layout, operands)), self.manual)
        return self._emit(make(Op.CALL, *map(_packed, operands), to_apply=new), callee.result_shape, layout)

    def on_shards(self, node: Node, operands: Sequence[Shard]) -> list[Shard]:
        """A custom call that every partition makes on what it holds, and that gives whole arrays."""
        local = [x.local for x in operands]
        new = node.with_operands(local).with_attrs(sharding=None, operand_layout_constraints=())
        return _leaves(self._emit(new, node.type, _completed(node.type, None)))

    def _emit(self, new: Node, shape: AnyShape, layout: Layout) -> Value:
        new.origin = self.partition.origin
        if new.has_effects:
            self.effects.append(new)
        return _unpacked(new, shape, layout)

    def _visit(self, node: Node, operands: list[Value]) -> Value:
        if node.op is Op.TUPLE:
            return operands
        if node.op is Op.GET_TUPLE_ELEMENT:
            return operands[0][node.attrs["index"]]
        wish, target = self.partitioner.wishes.of(self.old, node), target_of(node)
        is_split = any(x.sharding.is_split for x in _leaves(operands))
        if target in MARKS and node.attrs["sharding"]:
            return self._constraint(node, operands[0]) if target == CONSTRAINT else self._edge(node, operands[0])
        if target is not None:
            return self._custom_call(node, operands, wish)
        if node.op in _DRAWS:
            return self._agreed(self._whole(node, operands))
        is_wished = any(each and each.is_split for each in _leaves(wish))
        if not (is_split or is_wished or self.partitioner.kinds(node)[0]):
            return self._whole(node, operands)
        match node.op:
            case Op.CALL | Op.FUSION:
                return self.call(next(node.callees), operands)
            case Op.WHILE:
                return self._while(node, operands[0], wish)
            case Op.CONDITIONAL:
                return self._conditional(node, operands, wish)
            case Op.COPY | Op.OPT_BARRIER | Op.ADD_DEPENDENCY:
                packed = list(map(_packed, operands))
                return self._emit(make(node.op, *packed), node.type, _layout(operands[0]))
        return self._on_arrays(node, operands, wish)

    def _on_arrays(self, node: Node, operands: list[Value], wish: Layout) -> Value:
        parts = node.type.elements if isinstance(node.type, TupleShape) else [node.type]
        types = [*parts, *(x.type for x in node.operands)]
        if node.has_effects or not parts or not all(isinstance(x, Shape) and not x.holds_token for x in types):
            return self._whole(node, operands)
        wanted = wish if isinstance(wish, list) else [wish] * len(parts)
        results = partition_instruction(self.partition, node, operands, wanted)
        if not any(x.sharding.is_split for x in results) and self.partitioner.kinds(node)[1]:
            results = [x._replace(sharding=x.sharding._replace(manual=self._manual(node, operands))) for x in results]
        return results if isinstance(node.type, TupleShape) else results[0]

    def _manual(self, node: Node, operands: Sequence[Value]) -> MeshAxis:
        """Along which the result may differ, where every partition does an instruction on whole arrays."""
        manual = joined(*{x.sharding.manual for x in _leaves(operands)})
        if not self.partitioner.kinds(node)[1]:
            return manual
        groups = node.attrs.get("replica_groups") or node.attrs.get("source_target_pairs")
        if (
            manual
            and groups
            and all(len({manual.positions[p % len(manual.positions)] for p in g}) == len(set(g)) for g in groups)
        ):
            return manual  # its members differ only along what was manual already
        return self.partitioner.every

    def _gathered(self, node: Node, operands: Sequence[Value]) -> list[Node]:
        why = last_resort(node)
        return [_packed(self.laid_out(x, _completed(old.type, None), why)) for x, old in zip(operands, node.operands)]

    def _whole(self, node: Node, operands: Sequence[Value]) -> Value:
        new = node.with_operands(self._gathered(node, operands))
        return self._emit(new, node.type, _completed(node.type, None, self._manual(node, operands)))

    def _agreed(self, x: Shard) -> Shard:
        """Partitions that should hold the same array all take the first one's."""
        manual = joined(x.sharding.manual, self.manual)
        x = x._replace(sharding=x.sharding._replace(manual=manual))
        if not (copies := self.partitioner.every.without(manual)):
            return x
        groups = self.partition.groups(copies, [manual])
        return x._replace(local=self.partition.broadcast(x.local, groups, "one device's random numbers"))

    def _constraint(self, node: Node, x: Shard) -> Shard:
        target = node.attrs["sharding"]
        if self.partitioner.wishes.is_passed_over(self.old, node):
            return x
        found = _OPEN_DIMS.search(str(node.attrs["backend_config"]))
        if found and not any(target_of(user) in MARKS[1:] for user in self.old.users[node]):
            for d in map(int, filter(None, found[1].split(","))):
                if d < x.shape.rank and _extends(x.sharding.dims[d], target.dims[d]):
                    further = target.with_dim(d, x.sharding.dims[d])
                    target = further if are_independent(*further.axes) else target
        # The program's own word on what is manual is more exact than one that was inferred.
        if target.manual and are_independent(*x.sharding._replace(manual=target.manual).axes):
            x = x._replace(sharding=x.sharding._replace(manual=target.manual))
        return self.partition.resharded(x, _possible(target, x), "a change of sharding")

    def _edge(self, node: Node, x: Shard) -> Shard:
        """Into or out of a manual computation: the same data, seen as part of another array."""
        sharding, local = node.attrs["sharding"], x.local
        if sharding.shard_dims(node.dims) != local.dims or node.dtype is not local.dtype:
            side = "enters" if target_of(node) == FULL_TO_SHARD else "leaves"
            raise ShapeError(
                f"a shard of {local.type} {side} a manual computation, and cannot be {node.type}", node.span
            )
        return Shard(local, node.shape, sharding)

    def _custom_call(self, node: Node, operands: list[Value], wish: Layout) -> Value:
        rule, sharding = self.partitioner.custom_rule, node.attrs["sharding"]
        is_note = decomposition_for(node.attrs["custom_call_target"]) is mark
        if is_note and [x.type for x in node.operands] == [node.type]:
            return operands[0]
        if rule and all(isinstance(x, Shard) for x in operands):
            wanted = _leaves(_spread(node.type, wish))
            if (results := rule(self, node, operands, wanted)) is not None:
                return list(results) if isinstance(node.type, TupleShape) else results[0]
        if sharding and sharding.device is not None:
            return self._on_one_device(node, operands, sharding.device)
        return self._on_arrays(node, operands, wish) if node.attrs["num_batch_dims"] else self._whole(node, operands)

    def _on_one_device(self, node: Node, operands: Sequence[Value], device: int) -> Value:
        """The others skip the call, and are sent its results."""
        if device >= self.partition.count:
            raise ShapeError(f"this call is for partition {device} of {self.partition.count}", node.span)
        taken = build.tuple_of(self._gathered(node, operands))
        given = build.parameter(0, taken.type)
        call = node.with_operands(build.elements(given)).with_attrs(sharding=None)
        branches = (
            Computation("call", [given], call, [call]),
            build.trace("skip", [taken.type], lambda _: _zeros(node.type)),
        )
        which = self.partition.number.eq(device)
        new = make(Op.CONDITIONAL, which, taken, taken, branch_computations=branches)

        group = device, *(p for p in range(self.partition.count) if p != device)

        def shared(x: Shard) -> Shard:
            is_data = x.shape.size and not x.shape.holds_token
            return x._replace(local=self.partition.broadcast(x.local, [group], "one device's result")) if is_data else x

        return _mapped(shared, self._emit(new, node.type, _completed(node.type, None)))

    def _while(self, node: Node, state: Value, wish: Layout) -> Value:
        """The state keeps one layout. Where none is wished and it starts whole, it takes what the body makes of it."""
        wish, manual = _spread(node.type, wish), joined(*{x.sharding.manual for x in _leaves(state)})
        layout = _mapped(lambda x, wished: wished or x.sharding, state, wish)
        while True:
            layout = _mapped(functools.partial(_with_manual, manual=manual), layout)
            body, condition = (
                Scope(self.partitioner, node.attrs[name], [layout], self.manual) for name in ("body", "condition")
            )
            ends = joined(manual, *{x.sharding.manual for x in _leaves([body.result, condition.result])})
            better = _mapped(
                lambda each, wished, x: each if wished or each.is_split else _with_manual(x.sharding, each.manual),
                layout,
                wish,
                body.result,
            )
            if (better, ends) == (layout, manual):
                break
            layout, manual = better, ends
        why = "the state of a loop"
        go_on = condition.laid_out(condition.result, Sharding(), why)
        callees: dict[str, Any] = {
            "condition": condition.finish(go_on),
            "body": body.finish(body.laid_out(body.result, layout, why)),
        }
        return self._emit(make(Op.WHILE, _packed(self.laid_out(state, layout, why)), **callees), node.type, layout)

    def _conditional(self, node: Node, operands: Sequence[Value], wish: Layout) -> Value:
        which, why = self.partition.resharded(operands[0], Sharding(), "a branch's choice"), "the result of a branch"
        scopes = [
            Scope(self.partitioner, callee, [_layout(x)], self.manual) for callee, x in zip(node.callees, operands[1:])
        ]
        manual = joined(*{x.sharding.manual for x in _leaves([which, *(scope.result for scope in scopes)])})

        def chosen(wished: Sharding | None, *results: Shard) -> Sharding:
            split = [x.sharding for x in results if x.sharding.is_split]
            return _with_manual(wished or (split[0] if split else results[0].sharding), manual)

        layout = _mapped(chosen, _spread(node.type, wish), *(scope.result for scope in scopes))
        branches = [scope.finish(scope.laid_out(scope.result, layout, why)) for scope in scopes]
        new = make(Op.CONDITIONAL, which.local, *map(_packed, operands[1:]), branch_computations=branches)
        return self._emit(new, node.type, layout)


def _extends(axis: MeshAxis, major: MeshAxis) -> bool:
    return axis.size % major.size == 0 and axis.major(major.size) == major


def _with_manual(sharding: Sharding, manual: MeshAxis) -> Sharding:
    """An array cannot be split along an axis on which partitions have arrays of their own."""
    dims = tuple(axis if are_independent(axis, manual) else WHOLE for axis in sharding.dims)
    result = Sharding(dims, sharding.unreduced, manual)
    return result if are_independent(*result.axes) else Sharding.replicated(len(dims), manual)


def _possible(target: Sharding, x: Shard) -> Sharding:
    if x.shape.dynamic:
        return Sharding.replicated(x.shape.rank)
    return _with_manual(target, x.sharding.manual)


def _leaves(value: Value) -> list[Any]:
    return [leaf for each in value for leaf in _leaves(each)] if isinstance(value, list) else [value]


def _mapped(function: Callable[..., Any], *values: Value) -> Value:
    if isinstance(values[0], list):
        return [_mapped(function, *each) for each in zip(*values, strict=True)]
    return function(*values)


def _layout(value: Value) -> Layout:
    return _mapped(lambda x: x.sharding, value)


def _spread(shape: AnyShape, wish: Layout) -> Layout:
    """With a sharding or None for every array."""
    if isinstance(shape, Shape):
        return wish
    return [_spread(each, wish and wish[i]) for i, each in enumerate(shape.elements)]


def _completed(shape: AnyShape, wish: Layout, manual: MeshAxis = WHOLE) -> Layout:
    """An array with no wish is whole."""
    if isinstance(shape, Shape):
        return wish if wish and not shape.dynamic else Sharding.replicated(shape.rank, manual)
    return [_completed(each, wish and wish[i], manual) for i, each in enumerate(shape.elements)]


def _local_type(shape: AnyShape, layout: Layout) -> AnyShape:
    if isinstance(shape, TupleShape):
        return TupleShape(tuple(map(_local_type, shape.elements, layout)))
    return shape.with_dims(layout.shard_dims(shape.dims)) if any(layout.dims) else shape


def _packed(value: Value) -> Node:
    return build.tuple_of(map(_packed, value)) if isinstance(value, list) else value.local


def _unpacked(x: Node, shape: AnyShape, layout: Layout) -> Value:
    if isinstance(shape, Shape):
        return Shard(x, shape, layout)
    return list(map(_unpacked, build.elements(x), shape.elements, layout))


def _zeros(shape: AnyShape) -> Node:
    if isinstance(shape, TupleShape):
        return build.tuple_of(map(_zeros, shape.elements))
    return make(Op.AFTER_ALL) if shape.holds_token else build.full(shape, 0)


def _stamp(nodes: list[Node], origin: Origin) -> None:
    """Give an instruction's origin to all that was made for it."""
    while nodes:
        if (node := nodes.pop()).origin is None:
            node.origin = origin
            nodes += node.operands
