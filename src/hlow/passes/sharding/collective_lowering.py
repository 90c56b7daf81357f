"""Lower HLO's collectives to primitive ones on flat arrays, with ordinary ops around them to rearrange and to reduce.

Before:
    y = f32[6] reduce-scatter(x), dimensions={0}, to_apply=f      // on two devices
After:
    t = f32[12] host-call(x)                                      // an all-to-all
    y = f32[6] map(t[0:6], t[6:12]), to_apply=f

So any reducer works on any type, and is compiled like the rest of the program. Devices that share memory need less
of this: their primitives have the plain reducers, and work along any axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from hlow.analysis.reducers import sole_op
from hlow.decompositions.collectives import COLLECTIVES
from hlow.errors import ShapeError, UnsupportedError
from hlow.ir import Computation, Dims, DType, Node, Op, Partitioning, TupleShape, build, make
from hlow.ir.attributes import Alias
from hlow.ir.dtypes import F32, S32
from hlow.ir.records import dataclass
from hlow.ir.rewrite import Rebuilder, map_callees
from hlow.ir.slices import take
from hlow.passes.sharding import primitives
from hlow.passes.sharding.collective_scheduling import combine_all_reduces, overlap_collectives
from hlow.passes.sharding.primitives import Collective
from hlow.passes.sharding.replica_groups import Groups, chains_of, device_groups

ACROSS_DEVICES = frozenset([*COLLECTIVES, Op.REPLICA_ID, Op.PARTITION_ID])
_MOST_GATHERED = 1 << 16  # bytes; above this, a reduce-scatter and an all-gather beat one larger all-gather
_LEAST_PIECE = 256  # bytes of a row; for less, a transpose beats copying row by row


@dataclass
class CollectiveLowering:
    program: str
    partitioning: Partitioning
    reduces: Callable[[Op, DType], bool]
    target: str = primitives.COLLECTIVE  # any other works on a device's own memory, and writes no zeros
    shares_memory: bool = False
    overlaps: bool = True

    def computation(self, old: Computation) -> Computation:
        """A normalised computation, with its collectives as side effects: every device then does them in one order."""
        old = combine_all_reduces(old, self.partitioning)
        new = Rebuilder(old)
        for node in old.nodes:
            moved = new.on_new_operands(node)
            spare = {new[x] for x in node.operands if x.operands and len(old.users[x]) == 1}
            new[node] = moved if node.op is Op.GET_TUPLE_ELEMENT else self._lowered(moved, spare)
        lowered = new.finish(new.values())
        return overlap_collectives(lowered) if self.overlaps else lowered

    def _lowered(self, node: Node, spare: Collection[Node]) -> Node:
        """`spare` has the operands that nothing else needs."""
        if node.op in (Op.LOOP, Op.SWITCH):
            return map_callees(node, self.computation)
        _refuse_in_callees(node)
        if node.op is Op.REPLICA_ID:
            return primitives.device_number(node) / self.partitioning.partitions
        if node.op is Op.PARTITION_ID:
            return primitives.device_number(node).apply(Op.REMAINDER, self.partitioning.partitions)
        if node.op not in COLLECTIVES:
            return node
        results = _Expansion(self, node, spare).results()
        if [x.type for x in results] != list(node.type.leaves()):
            found = build.tuple_unless_one(results).type
            raise ShapeError(f"with its groups, this {node.op} gives {found}, not {node.type}", node.span)
        return build.tuple_of(results) if isinstance(node.type, TupleShape) else results[0]


def _refuse_in_callees(node: Node) -> None:
    for inner in (inner for callee in node.callees for inner in callee.nodes):
        if inner.op in ACROSS_DEVICES:
            raise UnsupportedError(f"{inner.op} is not supported inside a {node.op}", inner.span)
        _refuse_in_callees(inner)


class _Expansion:
    def __init__(self, lowering: CollectiveLowering, node: Node, spare: Collection[Node]) -> None:
        self.lowering, self.node, self.spare = lowering, node, spare
        self.groups: Groups = device_groups(node, lowering.partitioning)
        self.rings: Dims = ()
        if node.op is Op.COLLECTIVE_PERMUTE:
            chains, rings = chains_of(self.groups)
            self.groups, self.rings = chains + rings, tuple(ring[0] for ring in rings)
        self.count = max(map(len, self.groups), default=0)
        self.is_even = all(len(group) == self.count for group in self.groups)

    def results(self) -> list[Node]:
        node = self.node
        match node.op:
            case Op.COLLECTIVE_PERMUTE:
                return [self.primitive("permute", x) for x in node.operands]
            case Op.COLLECTIVE_BROADCAST:
                return [self.primitive("broadcast", x) for x in node.operands]
            case Op.ALL_REDUCE:
                return [self.all_reduced(x) for x in node.operands]
        if not self.is_even:
            raise ShapeError(f"the groups of {node.op} must all be of one size", node.span)
        if not node.attrs["dimensions"]:
            return self.tuple_all_to_all()
        (axis,) = node.attrs["dimensions"]
        return [self.along(x, axis) for x in node.operands]

    def along(self, x: Node, axis: int) -> Node:
        """An all-gather, an all-to-all or a reduce-scatter."""
        op, length, rows = self.node.op, x.dims[axis], math.prod(x.dims[:axis])
        if op is not Op.ALL_GATHER and length % self.count:
            raise ShapeError(f"axis {axis} of {x.type} cannot be split among {self.count} devices", self.node.span)
        reducer = self.plain_reducer(x) if op is Op.REDUCE_SCATTER else ""
        is_direct = self.lowering.shares_memory and (reducer or op is not Op.REDUCE_SCATTER)
        pieces = rows * (1 if op is Op.ALL_GATHER else self.count)
        length = {Op.ALL_GATHER: length * self.count, Op.REDUCE_SCATTER: length // self.count}.get(op, length)
        dims = (*x.dims[:axis], length, *x.dims[axis + 1 :])
        if is_direct and (rows == 1 or x.shape.nbytes >= pieces * _LEAST_PIECE):
            return self.primitive(op.text, x, dims, reducer, rows)
        if op is Op.ALL_GATHER:
            return _joined(self.all_gathered(x), axis)
        if is_direct and reducer:
            return self.primitive(op.text, self.split(x, axis), dims, reducer)
        exchanged = self.primitive("all-to-all", self.split(x, axis))
        return _joined(exchanged, axis) if op is Op.ALL_TO_ALL else self.tree_reduced(exchanged)

    def plain_reducer(self, x: Node) -> str:
        """The name of the reducer, if the communicator has it."""
        op = sole_op(self.node.attrs["to_apply"])
        return op.text if op and self.lowering.reduces(op, x.dtype) else ""

    def primitive(self, kind: str, x: Node, dims: Dims | None = None, reducer: str = "", rows: int = 1) -> Node:
        """A call of the communicator on `x`, flattened. Its result has `dims`, or else those of `x`."""
        lowering = self.lowering
        dims = x.dims if dims is None else dims
        target, devices = lowering.target, lowering.partitioning.devices
        is_alone = self.count == 1 and len(self.groups) == devices
        if is_alone or not x.shape.size:
            return build.reshape(x, dims)
        dtype, size = str(x.dtype), x.shape.size
        collective = Collective(lowering.program, kind, self.groups, dtype, size, self.rings, reducer, rows)
        operands, aliases = [build.reshape(x, [size])], []
        if kind == "all-reduce" and not lowering.overlaps and x in self.spare:
            aliases.append(Alias((0,), 0, ()))
        if target != primitives.COLLECTIVE and collective.leaves_zeros(devices):
            operands.append(build.full(collective.result, 0))
            aliases.append(Alias((0,), 1, ()))
        results, config = [collective.result], collective.text
        call = primitives.call(target, operands, results, self.node, config, output_to_operand_aliasing=aliases)
        return build.reshape(build.element(call, 0), dims)

    def all_gathered(self, x: Node) -> Node:
        return self.primitive("all-gather", x, (self.count, *x.dims))

    def split(self, x: Node, axis: int) -> Node:
        """A piece for each member, along a new first axis."""
        pieces = build.reshape(x, (*x.dims[:axis], self.count, x.dims[axis] // self.count, *x.dims[axis + 1 :]))
        return build.transpose(pieces, [axis, *range(axis), *range(axis + 1, len(pieces.dims))])

    def tuple_all_to_all(self) -> list[Node]:
        operands = self.node.operands
        if len(operands) != self.count or len({x.type for x in operands}) > 1:
            message = f"this all-to-all needs {self.count} operands of one type, one for each member of a group"
            raise ShapeError(message, self.node.span)
        pieces = self.primitive("all-to-all", build.stack(operands, 0))
        return [take(pieces, 0, i) for i in range(self.count)]

    def all_reduced(self, x: Node) -> Node:
        size = x.shape.size
        if reducer := self.plain_reducer(x):
            return self.primitive("all-reduce", x, reducer=reducer)
        if x.shape.nbytes * self.count <= _MOST_GATHERED or not self.is_even:
            return self.tree_reduced(self.all_gathered(x))
        padded = build.pad(build.reshape(x, [size]), 0, [(0, -size % self.count, 0)])
        scattered = self.tree_reduced(self.primitive("all-to-all", self.split(padded, 0)))  # a reduce-scatter
        whole = self.all_gathered(scattered)
        return build.reshape(build.slice_along(build.reshape(whole, padded.dims), 0, 0, size), x.dims)

    def tree_reduced(self, stacked: Node) -> Node:
        """Combine the members' arrays in a tree, neighbours first, so that the reducer need not commute."""
        reducer, dims = self.node.attrs["to_apply"], stacked.dims[1:]
        rows = build.reshape(stacked, [self.count, stacked.shape.size // self.count])
        if stacked.dtype.is_narrow_float and sole_op(reducer) is Op.ADD:
            rows, reducer = build.convert(rows, F32), build.combiner(Op.ADD, F32)
        width = 1  # how many members each row stands for
        while (count := rows.dims[0]) > 1:
            left, right = (build.slice_along(rows, 0, first, count - count % 2, 2) for first in (0, 1))
            pairs = make(Op.MAP, left, right, to_apply=reducer, dimensions=(0, 1))
            if not self.is_even:
                pairs = build.select((build.iota(pairs.dims, 0) * 2 + 1) * width < self.own_count(), pairs, left)
            unpaired = [build.slice_along(rows, 0, count - 1, count)] if count % 2 else []
            rows = build.concatenate([pairs, *unpaired], 0)
            width *= 2
        return build.convert(build.reshape(rows, dims), stacked.dtype)

    def own_count(self) -> Node:
        counts = sorted((device, len(group)) for group in self.groups for device in group)
        table = build.constant([count for _, count in counts], S32)
        return take(table, 0, primitives.device_number(self.node))


def _joined(stacked: Node, axis: int) -> Node:
    """The members' arrays, end to end along `axis`."""
    count, *dims = stacked.dims
    transposed = build.transpose(stacked, [*range(1, axis + 1), 0, *range(axis + 1, len(stacked.dims))])
    dims[axis] *= count
    return build.reshape(transposed, dims)
