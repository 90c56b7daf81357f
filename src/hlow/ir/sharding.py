"""Sharding: how a program and its arrays lie on devices. In XLA: HloSharding; in Shardy: TensorSharding."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

from hlow.errors import UnsupportedError
from hlow.ir.records import NamedTuple

MAX_DEVICES = 1 << 20

# Targets of the custom calls that carry shardings, as in XLA.
CONSTRAINT = "Sharding"  # its operand, laid out so
FULL_TO_SHARD, SHARD_TO_FULL = "SPMDFullToShardShape", "SPMDShardToFullShape"  # the edges of a manual computation
MARKS = CONSTRAINT, FULL_TO_SHARD, SHARD_TO_FULL

_remembered = functools.lru_cache(maxsize=4096)


class MeshAxis:
    """Each partition's position along an axis of a mesh, a part of one, or a product of several.

    Positions, unlike names, also serve a program whose meshes differ in their shapes and in their order of devices.
    """

    __slots__ = ("_hash", "positions", "size")

    def __init__(self, positions: Iterable[int] = ()) -> None:
        positions = tuple(positions)
        self.size = max(positions, default=0) + 1
        self.positions = positions if self.size > 1 else ()
        self._hash = hash(self.positions)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MeshAxis) and self._hash == other._hash and self.positions == other.positions

    def __repr__(self) -> str:
        return f"MeshAxis({self.positions})"

    def __bool__(self) -> bool:
        return self.size > 1

    def __mul__(self, minor: MeshAxis) -> MeshAxis:
        if not (self and minor):
            return self or minor
        return MeshAxis(a * minor.size + b for a, b in zip(self.positions, minor.positions))

    def major(self, size: int) -> MeshAxis:
        return self if size == self.size else MeshAxis(p // (self.size // size) for p in self.positions)

    def minor(self, size: int) -> MeshAxis:
        return self if size == self.size else MeshAxis(p % size for p in self.positions)

    def holds(self, part: MeshAxis) -> bool:
        """Whether a position along this axis settles the one along `part`."""
        return joined(self, part).size == self.size

    def without(self, part: MeshAxis) -> MeshAxis:
        """What is left of it beside a part that it holds."""
        if not part:
            return self
        alike: dict[int, dict[int, int]] = defaultdict(dict)
        for ours, theirs in sorted(zip(self.positions, part.positions)):
            alike[theirs].setdefault(ours, len(alike[theirs]))
        return MeshAxis(alike[theirs][ours] for ours, theirs in zip(self.positions, part.positions))


WHOLE = MeshAxis()  # of size 1: an array's axis that is not split


def numbered(keys: Iterable[Hashable]) -> MeshAxis:
    """The axis along which partitions with equal keys have one position, in the order of their first."""
    numbers: dict[Hashable, int] = {}
    return MeshAxis([numbers.setdefault(key, len(numbers)) for key in keys])


@_remembered
def joined(*axes: MeshAxis) -> MeshAxis:
    """The least axis that holds all of these, which may overlap."""
    return numbered(zip(*(axis.positions for axis in axes if axis)))


@_remembered
def are_independent(*axes: MeshAxis) -> bool:
    """Whether they could be different axes of one mesh."""
    counts = Counter(zip(*(axis.positions for axis in axes if axis)))
    return not counts or (len(counts) == math.prod(axis.size for axis in axes) and len(set(counts.values())) == 1)


class Sharding(NamedTuple):
    """An array's axis of size n that is split k ways has shards of ceil(n / k); what lies past its end is garbage.

    Partitions that have the same position along all of these hold the same data.
    """

    dims: tuple[MeshAxis, ...] = ()  # what splits each axis of the array
    unreduced: MeshAxis = WHOLE  # the array is the sum of what those along this hold
    manual: MeshAxis = WHOLE  # those along this have arrays of their own, as in shard_map; made by `joined`
    device: int | None = None  # the only partition that makes a custom call. In XLA: a maximal sharding

    @staticmethod
    def replicated(rank: int, manual: MeshAxis = WHOLE) -> Sharding:
        return Sharding((WHOLE,) * rank, manual=manual)

    @property
    def axes(self) -> tuple[MeshAxis, ...]:
        return *self.dims, self.unreduced, self.manual

    @property
    def is_split(self) -> bool:
        return any(self.dims) or bool(self.unreduced)

    def with_dim(self, d: int, axis: MeshAxis) -> Sharding:
        return self._replace(dims=(*self.dims[:d], axis, *self.dims[d + 1 :]))

    def shard_dims(self, dims: Sequence[int]) -> tuple[int, ...]:
        return tuple(-(-n // axis.size) for n, axis in zip(dims, self.dims, strict=True))

    def __str__(self) -> str:
        """As HLO spells it."""
        used = [axis for axis in self.axes if axis]
        if self.device is not None:
            return f"{{maximal device={self.device}}}"
        if not used:
            return "{replicated}"
        count = len(used[0].positions)
        copies = count // math.prod(axis.size for axis in used)
        last = {"unreduced": self.unreduced.size, "manual": self.manual.size, "replicated": copies}
        last = {kind: size for kind, size in last.items() if size > 1}
        if last.get("manual") == count:
            return "{manual}"
        sizes = ",".join(map(str, [*(axis.size for axis in self.dims), *last.values()]))
        order = ",".join(map(str, sorted(range(count), key=lambda p: [axis.positions[p] for axis in used])))
        note = " last_tile_dim_replicate" if list(last) == ["replicated"] else f" last_tile_dims={{{', '.join(last)}}}"
        return f"{{devices=[{sizes}]{order}{note if last else ''}}}"


class Partitioning(NamedTuple):
    """`is_automatic` says that the program is of whole arrays, and leaves it to the compiler to split the work."""

    replicas: int = 1
    partitions: int = 1
    is_automatic: bool = False
    # Where a program of shards was made from one of whole arrays: how each array or token at its edges is split.
    inputs: tuple[Sharding, ...] = ()
    outputs: tuple[Sharding, ...] = ()

    @property
    def devices(self) -> int:
        return self.replicas * self.partitions


ONE_DEVICE = Partitioning()


def checked_partitioning(replicas: int, partitions: int, is_automatic: bool) -> Partitioning:
    """From the counts that a module declares, where less than 1 means none was given."""
    partitioning = Partitioning(max(replicas, 1), max(partitions, 1), is_automatic)
    if partitioning.devices > MAX_DEVICES:
        raise UnsupportedError(f"the program is for {partitioning.devices} devices; the limit is {MAX_DEVICES:,}")
    return partitioning
