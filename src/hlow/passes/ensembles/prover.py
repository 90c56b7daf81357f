"""A prover of facts about loops, which is the simplifier: values that it makes one node are equal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count

from hlow.analysis.reducers import sole_op
from hlow.analysis.splats import splat_value
from hlow.ir import Computation, Dims, DType, Node, Op, build
from hlow.ir.rewrite import Rules, rewrite
from hlow.ir.shapes import other_axes
from hlow.passes.ensembles.ranges import Interval, constant_range, total_gains
from hlow.passes.simplify import algebraic_rules

_NUMBERS = count(-1, -1)  # of parameters that stand for any value, and so equal no other
_GATHER = ("offset_dims", "collapsed_slice_dims", "start_index_map", "operand_batching_dims")
_SCATTER = ("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims", "input_batching_dims")


def anything_like(x: Node) -> Node:
    return build.parameter(next(_NUMBERS), x.type)


def inlined(computation: Computation, arguments: Sequence[Node]) -> dict[Node, Node]:
    return build.substitute(computation, dict(zip(computation.parameters, arguments, strict=True)))


def implied(test: Node, value: bool) -> dict[Node, Node]:
    """What is known of other arrays, if every element of this one has a value."""
    facts, pending = {}, [(test, value)]
    while pending:
        node, value = pending.pop()
        facts[node] = build.full(node.shape, value)
        joins = Op.AND if value else Op.OR
        if node.op in (joins, Op.RESHAPE, Op.TRANSPOSE, Op.NOT):
            pending += [(x, value != (node.op is Op.NOT)) for x in node.operands if x not in facts]
        elif node.op is Op.REDUCE and sole_op(node.attrs["to_apply"]) is joins:
            pending.append((node.operands[0], value))
    return facts


class Prover:
    """Its own rules are for masked updates, which write back what they have read, as Equinox's buffers do."""

    def __init__(self) -> None:
        self.ranges: dict[Node, Interval] = {}
        self.rules = Rules(algebraic_rules())
        self.rules.on(Op.COMPARE)(self._compare_by_range)
        self.rules.on(Op.LOOP)(self._pass_unchanged_state)
        self.rules.on(Op.DYNAMIC_UPDATE_SLICE)(self._write_back_slice)
        self.rules.on(Op.SCATTER)(self._write_back_gathered)

    def simplified(self, values: Sequence[Node], facts: Mapping[Node, Node] | None = None) -> list[Node]:
        claim = Computation("claim", [], build.tuple_of(values))
        if facts:
            claim = Computation("claim", [], build.substitute(claim, facts)[claim.root])
        return list(rewrite(claim, self.rules, nested=False).results)

    def any_trip(self, loop: Node, operands: Sequence[Node]) -> list[Node]:
        """The arguments of some trip: the invariants are known, and of the state only its counters' ranges."""
        state = list(map(anything_like, operands[: len(loop.attrs["body"].results)]))
        for i, gain in total_gains(loop, operands).items():
            if (first := self._range_of(operands[i])) and first.plus(gain).fits(state[i]):
                self.ranges[state[i]] = first.plus(gain)
        return [*state, *operands[len(state) :]]

    def _range_of(self, node: Node) -> Interval | None:
        return self.ranges.get(source := self._source(node)) or constant_range(source)

    def _source(self, node: Node) -> Node:
        """The same integers in the same order, ahead of reshapes and of conversions that lose nothing."""
        if node.op is Op.RESHAPE:
            return self._source(node.operands[0])
        if node.op is Op.CONVERT and node.operands[0].dtype.is_integer:
            x = node.operands[0]
            if (self._range_of(x) or Interval(x.dtype.min, x.dtype.max)).fits(node):
                return self._source(x)
        return node

    def _compare_by_range(self, node: Node) -> Node | None:
        """JAX adds the length to an index that is negative."""
        x, y = map(self._range_of, node.operands)
        is_never = x and y and node.attrs["direction"] == "LT" and x.low >= y.high
        return build.full(node.shape, False) if is_never else None

    def _pass_unchanged_state(self, node: Node) -> Node | None:
        """Of an inner loop that the outer one's flag masks."""
        body = node.attrs["body"]
        if not any(x.dtype is DType.PRED and splat_value(x) is not None for x in node.operands[len(body.results) :]):
            return None
        before = self.any_trip(node, node.operands)
        known, state = inlined(body, before), before[: len(body.results)]
        values = self.simplified([*state, *(known[x] for x in body.results)])
        pairs = zip(node.operands, values, values[len(state) :])
        return build.tuple_of(x if old is new else anything_like(x) for x, old, new in pairs)

    def _write_back_slice(self, node: Node) -> Node | None:
        x, update, *starts = node.operands
        if update.op is not Op.DYNAMIC_SLICE or update.operands[0] is not x:
            return None
        places = zip(starts, update.operands[1:], x.dims, update.dims)
        return x if all(n == size or self._source(a) is self._source(b) for a, b, n, size in places) else None

    def _write_back_gathered(self, node: Node) -> Node | None:
        """A window that is out of bounds is read elsewhere, but is not written."""
        x, indices, update, *others = node.operands
        gather, combiner = update.operands[0] if update.op is Op.RESHAPE else update, node.attrs["to_apply"]
        if others or gather.op is not Op.GATHER or gather.operands[0] is not x:
            return None
        written = self._windows(node, indices, update.dims, _SCATTER, "scatter_indices_batching_dims")
        read = self._windows(gather, gather.operands[1], gather.dims, _GATHER, "start_indices_batching_dims")
        return x if combiner.root is combiner.parameters[1] and written is not None and written == read else None

    def _windows(self, node: Node, indices: Node, dims: Dims, names: Sequence[str], paired: str) -> object:
        """The elements that a gather or a scatter visits, in order, if it has one window for each member."""
        window_axes, dropped, indexed, batching = (node.attrs[name] for name in names)
        whole, vector_axis = node.operands[0].dims, node.attrs["index_vector_dim"]
        pairs = dict(zip(node.attrs[paired], batching))
        batch = [pairs.get(d) for d in other_axes(len(indices.dims), [vector_axis])]
        axes = dict(zip(other_axes(len(dims), window_axes), batch))
        axes |= dict(zip(window_axes, other_axes(len(whole), dropped, batching)))
        order = [(axes[d], size) for d, size in enumerate(dims) if size > 1]
        is_joined = indices.op is Op.CONCATENATE and indices.attrs["dimensions"] == (vector_axis,)
        parts = indices.operands if is_joined else [indices]
        if len(parts) != len(indexed) or any(d is None for d, _ in order):
            return None
        return order, {d: self._source(x) for d, x in zip(indexed, parts) if dict(order).get(d, 1) < whole[d]}
