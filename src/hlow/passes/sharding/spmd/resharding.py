"""Resharding: the collectives that take an array from one sharding to another, and the bytes that they move.

In XLA: PartitionedHlo::Reshard. Steps that shrink a shard come first, and an all-gather comes last.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from hlow.ir import Dims, Shape
from hlow.ir.sharding import WHOLE, MeshAxis, Sharding, are_independent

LATENCY = 64  # bytes that a collective is charged besides, so that of two equal plans the shorter wins


class Move(Enum):
    SLICE = auto()
    REDUCE_SCATTER = auto()
    ALL_REDUCE = auto()
    PERMUTE = auto()
    ALL_TO_ALL = auto()
    ALL_GATHER = auto()
    EMBED = auto()  # each puts its shard in its place among zeros, and the array is their sum
    UNREDUCE = auto()  # all but the first of a group hold zeros


class Step(NamedTuple):
    move: Move
    result: Sharding
    axis: MeshAxis = WHOLE  # along which its partitions communicate
    gathered: int = -1  # the array's axis that is split in fewer parts afterwards
    scattered: int = -1  # and the one that is split in more


@functools.lru_cache(maxsize=4096)
def steps_between(dims: Dims, source: Sharding, target: Sharding) -> tuple[Step, ...]:
    """What is manual in `source` stays so."""
    target = target._replace(manual=source.manual)
    if source == target:
        return ()
    step = next(_possible_steps(dims, source, target))
    return step, *steps_between(dims, step.result, target)


def bytes_between(shape: Shape, source: Sharding, target: Sharding) -> float:
    """About how many each partition receives."""
    total = 0.0
    for step in steps_between(shape.dims, source, target):
        held, k = math.prod(source.shard_dims(shape.dims)) * shape.dtype.itemsize, step.axis.size
        if step.move not in (Move.SLICE, Move.EMBED):
            shares = {Move.ALL_GATHER: k - 1, Move.ALL_REDUCE: 2 * (k - 1) / k, Move.PERMUTE: 1, Move.UNREDUCE: 1}
            total += LATENCY + held * shares.get(step.move, (k - 1) / k)
        source = step.result
    return total


def major_parts(axis: MeshAxis) -> Iterator[MeshAxis]:
    """The axis itself, and then ever smaller parts of it."""
    return (axis.major(size) for size in _divisors(axis.size))


def common_major(n: int, a: MeshAxis, b: MeshAxis) -> MeshAxis:
    """The most of two splits of `n` elements that they agree on. Padded shards do not nest."""
    if a == b:
        return a
    if n % a.size or n % b.size:
        return WHOLE
    return next((a.major(k) for k in _divisors(math.gcd(a.size, b.size)) if a.major(k) == b.major(k)), WHOLE)


def _divisors(n: int) -> list[int]:
    """All but 1, largest first."""
    small = [k for k in range(1, math.isqrt(n) + 1) if n % k == 0]
    return sorted({*small, *(n // k for k in small)} - {1}, reverse=True)


def _possible_steps(dims: Dims, source: Sharding, target: Sharding) -> Iterator[Step]:
    """The best first."""
    surplus: dict[int, MeshAxis] = {}  # what splits an axis of the array, and must not
    lacking: list[tuple[int, MeshAxis]] = []  # each part by which an axis with no surplus could be split next
    for d, (n, ours, theirs) in enumerate(zip(dims, source.dims, target.dims, strict=True)):
        common = common_major(n, ours, theirs)
        if common != ours:
            surplus[d] = ours.minor(ours.size // common.size)
        elif rest := theirs.minor(theirs.size // ours.size):
            lacking += [(d, part) for part in ([rest] if n % theirs.size else major_parts(rest))]

    def split(d: int, part: MeshAxis) -> Sharding:
        return source.with_dim(d, source.dims[d] * part)

    for d, part in lacking:
        if are_independent(part, *source.axes):
            yield Step(Move.SLICE, split(d, part), part, scattered=d)

    yield from _sums(source, target, lacking)

    for d, extra in surplus.items():
        if target.unreduced.holds(extra):
            kept = source.dims[d].major(source.dims[d].size // extra.size)
            yield Step(Move.EMBED, source.with_dim(d, kept)._replace(unreduced=source.unreduced * extra), extra, d)

    if surplus and [axis.size for axis in source.dims] == [axis.size for axis in target.dims]:
        yield Step(Move.PERMUTE, source._replace(dims=target.dims))

    for d, extra in surplus.items():
        axis = source.dims[d]
        for other, part in lacking:
            is_whole_part = dims[d] % axis.size == 0 or part == axis
            if is_whole_part and extra.size % part.size == 0 and extra.minor(part.size) == part:
                result = split(other, part).with_dim(d, axis.major(axis.size // part.size))
                yield Step(Move.ALL_TO_ALL, result, part, d, other)

    # An axis that the target has no use for goes first, since the others may then move by an all-to-all.
    for d, extra in sorted(surplus.items(), key=lambda item: not are_independent(item[1], *target.dims)):
        axis = source.dims[d]
        yield Step(Move.ALL_GATHER, source.with_dim(d, axis.major(axis.size // extra.size)), extra, gathered=d)

    yield Step(Move.UNREDUCE, target, target.unreduced.without(source.unreduced))


def _sums(source: Sharding, target: Sharding, lacking: list[tuple[int, MeshAxis]]) -> Iterator[Step]:
    stays = target.unreduced if source.unreduced.holds(target.unreduced) else WHOLE
    if target.unreduced.holds(source.unreduced):
        stays = source.unreduced
    if summed := source.unreduced.without(stays):
        for d, part in lacking:
            if summed.holds(part):
                result = source.with_dim(d, source.dims[d] * part)._replace(unreduced=source.unreduced.without(part))
                yield Step(Move.REDUCE_SCATTER, result, part, scattered=d)
        yield Step(Move.ALL_REDUCE, source._replace(unreduced=stays), summed)
