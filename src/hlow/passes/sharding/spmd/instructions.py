"""Partitioning one instruction on arrays: reshard its operands, do it on the shards, and combine partial results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlow.analysis.factors import resized
from hlow.analysis.reducers import monoid_ops, sole_op
from hlow.ir import Node, Op, build, make
from hlow.ir.attributes import Range
from hlow.ir.dtypes import F32
from hlow.ir.sharding import WHOLE, MeshAxis, Sharding, are_independent
from hlow.ir.slices import with_axis
from hlow.passes.sharding.spmd import halos, lookups
from hlow.passes.sharding.spmd.assignment import Assignment
from hlow.passes.sharding.spmd.reshapes import carried, surviving
from hlow.passes.sharding.spmd.resharding import bytes_between
from hlow.passes.sharding.spmd.shards import Partition, Shard

LAST_RESORT = "last resort"
_IDEMPOTENT = Op.MAXIMUM, Op.MINIMUM, Op.AND, Op.OR
_MOST_PADDED_PARTS = 4  # of a concatenation along a split axis; each costs a pass over the whole result


def partition_instruction(
    partition: Partition, node: Node, operands: Sequence[Shard], wanted: Sequence[Sharding | None]
) -> list[Shard]:
    if node.op is Op.RESHAPE and node.shape.size and not (node.shape.dynamic or operands[0].shape.dynamic):
        return [_reshape(partition, node, operands[0], wanted[0])]
    if node.op is Op.CONCATENATE and _is_worth_padding(node, operands):
        return [_concatenate(partition, node, operands, wanted[0])]
    if node.op is Op.REVERSE and _is_evenly_split(operands[0], node.attrs["dimensions"]):
        return [_reverse(partition, node, operands[0])]
    return _LocalInstruction(Assignment(partition, node, operands, wanted)).results()


def last_resort(node: Node) -> str:
    return f"{LAST_RESORT}: {node.attrs.get('custom_call_target', node.op)} cannot be split so"


def _reshape(partition: Partition, node: Node, x: Shard, wanted: Sharding | None) -> Shard:
    old, new = x.shape.dims, node.dims
    if wanted and not are_independent(*wanted.dims, wanted.unreduced, x.sharding.manual):
        wanted = None
    kept = x.sharding if wanted and wanted.unreduced == x.sharding.unreduced else x.sharding._replace(unreduced=WHOLE)
    sources = [surviving(kept, old, new)]
    if wanted:
        sources.append(surviving(carried(kept._replace(dims=wanted.dims), new, old), old, new))

    def cost(source: Sharding) -> float:
        made = carried(source, old, new)
        return bytes_between(x.shape, x.sharding, source) + bytes_between(node.shape, made, wanted or made)

    source = min(sources, key=cost)
    made = carried(source, old, new)
    is_lost = x.sharding.shard_dims(old) != source.shard_dims(old) and source is sources[0]
    local = partition.resharded(x, source, last_resort(node) if is_lost else "for a reshape").local
    return Shard(build.reshape(local, made.shard_dims(new)), node.shape, made)


def _is_evenly_split(x: Shard, along: Sequence[int]) -> bool:
    sizes = [(x.shape.dims[d], x.sharding.dims[d].size) for d in along]
    return any(k > 1 for _, k in sizes) and all(n % k == 0 for n, k in sizes) and not x.sharding.unreduced


def _reverse(partition: Partition, node: Node, x: Shard) -> Shard:
    """Each shard is reversed where it is, and is then the one that belongs at the other end."""
    mirrored = x.sharding
    for d in node.attrs["dimensions"]:
        axis = mirrored.dims[d]
        mirrored = mirrored.with_dim(d, MeshAxis(axis.size - 1 - p for p in axis.positions))
    local = make(Op.REVERSE, x.local, dimensions=node.attrs["dimensions"])
    return partition.resharded(Shard(local, x.shape, mirrored), x.sharding, "shards in reverse order")


def _is_worth_padding(node: Node, operands: Sequence[Shard]) -> bool:
    (d,), largest = node.attrs["dimensions"], max(operands, key=lambda x: x.shape.size)
    return bool(largest.sharding.dims[d]) and len(operands) <= _MOST_PADDED_PARTS and largest.shape.size > 0


def _concatenate(partition: Partition, node: Node, operands: Sequence[Shard], wanted: Sharding | None) -> Shard:
    """Along a split axis: each part is padded to the whole size, which moves only halos, and one is picked."""
    (d,), start, result = node.attrs["dimensions"], 0, None
    largest = max(operands, key=lambda x: x.shape.size).sharding._replace(unreduced=WHOLE)

    def emit(like: Node, *arrays: Shard) -> Shard:
        return partition_instruction(partition, like, arrays, [largest])[0]

    def scalar(x: Node) -> Shard:
        return Shard(x, x.shape, Sharding())

    index, zero = emit(build.iota(node.dims, d)), scalar(build.constant(0, node.dtype))
    for x in operands:
        amounts = [(start, n - start - x.shape.dims[d]) if each == d else (0, 0) for each, n in enumerate(node.dims)]
        padded = build.pad(build.parameter(0, x.shape), zero.local, amounts)
        part = emit(padded, x, zero) if padded.op is Op.PAD else x
        is_reached = index._replace(local=index.local >= start, shape=index.shape.with_dtype((index.local >= 0).dtype))
        picked = make(Op.SELECT, *(build.parameter(i, each.shape) for i, each in enumerate((is_reached, part, part))))
        result = emit(picked, is_reached, part, result) if result else part
        start += x.shape.dims[d]
    assert result
    return result


class _LocalInstruction:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment, self.partition, self.node = assignment, assignment.partition, assignment.node
        self.split = {factor: axis for factor, axis in zip(assignment.factors, assignment.axes) if axis}
        self.made = [assignment.result_sharding(i, assignment.axes) for i in range(len(assignment.results))]
        self.dims = [made.shard_dims(shape.dims) for made, shape in zip(self.made, assignment.results)]
        self.reduced = assignment.reduced(assignment.axes)
        self.attrs = dict(self.node.attrs)
        self.operands = list(map(self._operand, range(len(assignment.operands))))

    def _operand(self, i: int) -> Node:
        assignment, x = self.assignment, self.assignment.operands[i]
        has_factor = {
            factor.operands[i] for factor in assignment.factors if factor in self.split or factor in assignment.plain
        }
        is_lost = any(axis and d not in has_factor and x.shape.dims[d] > 1 for d, axis in enumerate(x.sharding.dims))
        target = assignment.operand_sharding(i, assignment.axes)
        is_gathered = is_lost and _parts(target) < _parts(x.sharding)
        why = last_resort(self.node) if is_gathered else f"an operand of {self.node.op}"
        return self.partition.resharded(x, target, why).local

    def results(self) -> list[Shard]:
        self._exchange_halos()
        local = self._reduction() if self.node.op is Op.REDUCE else self._emit()
        assignment, results = self.assignment, []
        for i, (x, shape, made) in enumerate(zip(local, assignment.results, self.made)):
            final = assignment.final_sharding(i, assignment.axes) if made.unreduced else made
            summed = self.partition.resharded(Shard(x, shape.with_dtype(x.dtype), made), final, "partial sums")
            results.append(Shard(build.convert(summed.local, shape.dtype), shape, summed.sharding))
        return results

    def _exchange_halos(self) -> None:
        node, assignment = self.node, self.assignment
        for factor, sliding in assignment.sliding.items():
            if axis := self.split.get(factor):
                halo = halos.Halo(sliding, factor.size, axis.size)
                arrays = [i for i, d in enumerate(factor.operands) if d is not None]
                d = factor.operands[0]
                assert d is not None
                for i in arrays:
                    others = assignment.operand_sharding(i, assignment.axes).with_dim(d, WHOLE).axes
                    padding = 0 if node.op in (Op.SLICE, Op.CONVOLUTION) else self.operands[len(arrays) + i]
                    self.operands[i] = halo.exchange(self.partition, self.operands[i], d, axis, others, padding)
                halos.without_padding(self.attrs, sliding)
                if node.op is Op.SLICE:
                    ranges = self.attrs["slice"]
                    self.attrs["slice"] = *ranges[:d], Range(0, halo.length, sliding.stride), *ranges[d + 1 :]

    def _mask(self, values: Sequence[Any]) -> None:
        """Put each operand's value, where it has one, in the padding of the axes that are reduced."""
        for factor, axis in self.split.items():
            if factor.is_reduced and factor in self.assignment.plain:
                for i, (d, value) in enumerate(zip(factor.operands, values)):
                    if d is not None and value is not None:
                        self.operands[i] = self.partition.masked(self.operands[i], d, axis, factor.size, value)

    def _emit(self) -> list[Node]:
        node, partition, operands = self.node, self.partition, self.operands
        if node.op is Op.SCATTER and self.reduced:  # what is scattered into must be counted once
            self._mask([None, None, -0.0 if node.dtype.is_float else 0])
            operands[0] = partition.only_on_first(operands[0], self.reduced, -0.0 if node.dtype.is_float else 0)
            self.attrs |= {"unique_indices": False, "indices_are_sorted": False}
        else:
            self._mask([0, 0])
        if any(factor.size % axis.size for factor, axis in self.split.items()):  # garbage keeps no promise
            self.attrs |= {name: False for name in ("unique_indices", "indices_are_sorted") if name in self.attrs}
        starts = {
            d: partition.start(axis, operands[0].dims[d])
            for factor, axis in self.split.items()
            if factor in self.assignment.lookups and (d := factor.operands[0]) is not None
        }
        inside = lookups.localised(node, operands, starts) if starts else None
        if self.reduced and node.op in (Op.DOT, Op.CONVOLUTION) and node.dtype.is_narrow_float:
            node = Node(node.op, node.operands, node.attrs, node.shape.with_dtype(F32), node.origin)  # to round once
        result = resized(node, operands, self.dims, **self.attrs)
        if node.op is Op.IOTA:
            return [self._iota(result)]
        return build.elements(lookups.where_landed(node, operands, result, inside))

    def _iota(self, result: Node) -> Node:
        d = self.node.attrs["iota_dimension"]
        if not (axis := self.made[0].dims[d]):
            return result
        return build.convert(
            self.partition.indices(result, d, self.partition.start(axis, result.dims[d])), result.dtype
        )

    def _reduction(self) -> list[Node]:
        node, partition, count = self.node, self.partition, len(self.made)
        if not self.reduced:
            return self._emit()
        reducer = node.attrs["to_apply"]
        op, dtype = sole_op(reducer), self.operands[0].dtype
        if op is Op.ADD and dtype.is_narrow_float:
            self.operands = [build.convert(x, F32) for x in self.operands]
            reducer = build.combiner(Op.ADD, F32)
        initial, ops = self.operands[count:], (Op.ADD,) if op is Op.ADD else monoid_ops(reducer)
        neutral = [_identity(each, x) for each, x in zip(ops, initial)] if ops else initial
        self._mask(neutral)
        if ops:
            initial = [
                x if each in _IDEMPOTENT or _is_zero_of_sum(each, x) else partition.only_on_first(x, self.reduced, y)
                for each, x, y in zip(ops, initial, neutral)
            ]
        partial = make(
            Op.REDUCE, *self.operands[:count], *initial, dimensions=self.attrs["dimensions"], to_apply=reducer
        )
        if op is Op.ADD:
            return [partial]
        self.made = [made._replace(unreduced=WHOLE) for made in self.made]
        others = self.made[0].axes
        if count == 1:
            return [partition.all_reduce(partial, reducer, self.reduced, others, "partial results")]
        stacked = [
            partition.all_gather(with_axis(x, 0), 0, self.reduced, others, "partial results")
            for x in build.elements(partial)
        ]
        return build.elements(make(Op.REDUCE, *stacked, *neutral, dimensions=(0,), to_apply=reducer))


def _identity(op: Op, like: Node) -> Node:
    identity = build.identity_of(op, like.dtype)
    return like.filled(0 if identity is None else identity)


def _is_zero_of_sum(op: Op, x: Node) -> bool:
    return op is Op.ADD and x.op is Op.CONSTANT and not x.attrs["value"].any()


def _parts(sharding: Sharding) -> int:
    total: MeshAxis = WHOLE
    for axis in sharding.dims:
        total *= axis
    return total.size
