"""A partition's part of an array, and the instructions by which partitions exchange theirs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hlow.ir import Computation, Dims, Node, Op, Origin, Partitioning, Shape, build, make
from hlow.ir.dtypes import S32, S64
from hlow.ir.sharding import MeshAxis, Sharding
from hlow.ir.slices import take
from hlow.passes.sharding.spmd.resharding import Move, Step, steps_between


class Shard(NamedTuple):
    """In XLA: PartitionedHlo."""

    local: Node
    shape: Shape  # of the whole array
    sharding: Sharding


class Partition:
    """Builds one computation of the program that every partition runs. In XLA: SpmdBuilder."""

    def __init__(self, partitioning: Partitioning) -> None:
        self.count, self.replicas = partitioning.partitions, partitioning.replicas
        self.origin = Origin()  # of the instruction that is being partitioned
        self.number = make(Op.PARTITION_ID)
        self._done: dict[tuple[Node, Shape, Sharding, Step], Node] = {}

    def own(self, values: Sequence[int], axis: MeshAxis) -> Node:
        """The one of `values` that is at this partition's position along an axis."""
        dtype = S32 if max(map(abs, values)) <= S32.max // 2 else S64
        if len(set(values)) == 1:
            return build.constant(values[0], dtype)
        return take(build.constant([values[p] for p in axis.positions], dtype), 0, self.number)

    def start(self, axis: MeshAxis, size: int) -> Node:
        """Where this partition's shard of `size` elements starts."""
        return self.own([p * size for p in range(axis.size)], axis)

    def indices(self, x: Node, d: int, start: Node) -> Node:
        """For each element of `x`, `start` plus its index along `d`."""
        return build.iota(x.dims, d, start.dtype) + start

    def only_on_first(self, x: Node, axis: MeshAxis, otherwise: Any) -> Node:
        return build.select(self.start(axis, 1).eq(0), x, otherwise) if axis else x

    def masked(self, x: Node, d: int, axis: MeshAxis, size: int, value: Any) -> Node:
        """With `value` in place of the garbage that lies past the `size` elements of an uneven axis."""
        if size % axis.size == 0:
            return x
        return build.select(self.indices(x, d, self.start(axis, x.dims[d])) < size, x, value)

    def resharded(self, x: Shard, target: Sharding, why: str) -> Shard:
        """`why` is for `explain`. No step is done twice."""
        local, sharding = x.local, x.sharding
        if not x.shape.size:
            sharding = target._replace(manual=sharding.manual)
            shape = x.shape.with_dims(sharding.shard_dims(x.shape.dims))
            return Shard(local if local.type == shape else build.full(shape, 0), x.shape, sharding)
        for step in steps_between(x.shape.dims, sharding, target):
            key = local, x.shape, sharding, step
            if key not in self._done:
                self._done[key] = self._take(step, Shard(local, x.shape, sharding), why)
            local, sharding = self._done[key], step.result
        return Shard(local, x.shape, sharding)

    def has_begun(self, x: Shard, target: Sharding) -> bool:
        """Whether that resharding, or at least its first step, is paid for already."""
        steps = steps_between(x.shape.dims, x.sharding, target)
        return bool(steps) and steps[0].move is not Move.SLICE and (*x, steps[0]) in self._done

    def _take(self, step: Step, x: Shard, why: str) -> Node:
        local, axis, d = x.local, step.axis, step.scattered
        dims = step.result.shard_dims(x.shape.dims)
        if d >= 0:
            local = resized_along(local, d, dims[d] * axis.size)
        others = _others(step, x.sharding)
        match step.move:
            case Move.SLICE:
                starts = self._starts(axis, dims[d], d, len(dims))
                return make(Op.DYNAMIC_SLICE, local, *starts, dynamic_slice_sizes=dims)
            case Move.EMBED:
                size, g = local.dims[step.gathered], step.gathered
                zeros = build.full(local.shape.with_dims((*dims[:g], size * axis.size, *dims[g + 1 :])), 0)
                local = make(Op.DYNAMIC_UPDATE_SLICE, zeros, local, *self._starts(axis, size, g, len(dims)))
            case Move.UNREDUCE:
                return self.only_on_first(local, axis, 0)
            case Move.ALL_REDUCE:
                return self.all_reduce(local, build.combiner(Op.ADD, local.dtype), axis, others, why)
            case Move.REDUCE_SCATTER:
                attrs = {"dimensions": (d,), "to_apply": build.combiner(Op.ADD, local.dtype)}
                return self._across(Op.REDUCE_SCATTER, local, dims, self.groups(axis, others), why, **attrs)
            case Move.PERMUTE:
                return self.permute(local, self._pairs(x.sharding, step.result), why)
            case Move.ALL_TO_ALL:
                local = self._all_to_all(local, d, step.gathered, self.groups(axis, others), why)
            case Move.ALL_GATHER:
                local = self.all_gather(local, step.gathered, axis, others, why)
        return resized_along(local, step.gathered, dims[step.gathered])

    def _starts(self, axis: MeshAxis, size: int, d: int, rank: int) -> list[Node]:
        start = self.start(axis, size)
        return [start if each == d else start.filled(0) for each in range(rank)]

    def groups(self, axis: MeshAxis, others: Iterable[MeshAxis]) -> list[Dims]:
        """Partitions that differ along `axis` alone, in its order. The nth copies of shards go together."""
        fixed = [other.positions for other in others if other]
        groups: dict[tuple[Any, ...], dict[int, int]] = defaultdict(dict)
        copies: dict[tuple[Any, ...], int] = defaultdict(int)
        for p, position in enumerate(axis.positions):
            place = tuple(positions[p] for positions in fixed)
            groups[place, copies[place, position]][position] = p
            copies[place, position] += 1
        return [tuple(group[position] for position in range(axis.size)) for group in groups.values()]

    def all_reduce(self, x: Node, reducer: Computation, axis: MeshAxis, others: Iterable[MeshAxis], why: str) -> Node:
        return self._across(Op.ALL_REDUCE, x, x.dims, self.groups(axis, others), why, to_apply=reducer)

    def all_gather(self, x: Node, d: int, axis: MeshAxis, others: Iterable[MeshAxis], why: str) -> Node:
        dims = (*x.dims[:d], x.dims[d] * axis.size, *x.dims[d + 1 :])
        return self._across(Op.ALL_GATHER, x, dims, self.groups(axis, others), why, dimensions=(d,))

    def permute(self, x: Node, pairs: Sequence[tuple[int, int]], why: str) -> Node:
        return self._collective(Op.COLLECTIVE_PERMUTE, x, x.dims, why, source_target_pairs=tuple(pairs))

    def broadcast(self, x: Node, groups: Sequence[Dims], why: str) -> Node:
        """From the first of each group."""
        return self._collective(Op.COLLECTIVE_BROADCAST, x, x.dims, why, replica_groups=tuple(groups))

    def _all_to_all(self, x: Node, split: int, joined: int, groups: Sequence[Dims], why: str) -> Node:
        k, dims = len(groups[0]), list(x.dims)
        dims[split] //= k
        pieces = self._collective(Op.ALL_TO_ALL, x, x.dims, why, replica_groups=tuple(groups), dimensions=(split,))
        order = [d + (d >= split) for d in range(len(dims))]
        order.insert(joined, split)
        stacked = build.transpose(build.reshape(pieces, [*dims[:split], k, *dims[split:]]), order)
        dims[joined] *= k
        return build.reshape(stacked, dims)

    def _pairs(self, source: Sharding, target: Sharding) -> list[tuple[int, int]]:
        """Each partition gets its shard from one that holds it: from itself, if it can."""
        held, wanted = (
            [tuple(a.positions[p] for a in each.axes if a) for p in range(self.count)] for each in (source, target)
        )
        senders = defaultdict(list)
        for p in reversed(range(self.count)):
            if held[p] != wanted[p]:
                senders[held[p]].append(p)
        return [(p if held[p] == wanted[p] else senders[wanted[p]].pop(), p) for p in range(self.count)]

    def _across(self, op: Op, x: Node, dims: Dims, groups: Sequence[Dims], why: str, **attrs: Any) -> Node:
        devices = [tuple(r * self.count + p for p in group) for r in range(self.replicas) for group in groups]
        return self._collective(op, x, dims, why, replica_groups=tuple(devices), use_global_device_ids=True, **attrs)

    def _collective(self, op: Op, x: Node, dims: Dims, why: str, **attrs: Any) -> Node:
        origin = self.origin._replace(name="", why_moved=why)
        return make(op, x, shape=x.shape.with_dims(dims), origin=origin, channel_id=1, **attrs)


def _others(step: Step, source: Sharding) -> tuple[MeshAxis, ...]:
    """The axes along which the members of one of a step's groups agree."""
    if step.move is Move.ALL_TO_ALL:
        return source.with_dim(step.gathered, step.result.dims[step.gathered]).axes
    return step.result._replace(dims=source.dims).axes if step.move is Move.REDUCE_SCATTER else step.result.axes


def resized_along(x: Node, d: int, size: int) -> Node:
    """Cut short, or padded with zeros."""
    if size <= x.dims[d]:
        return build.slice_along(x, d, 0, size)
    return build.pad(x, 0, [(0, size - n if each == d else 0) for each, n in enumerate(x.dims)])
