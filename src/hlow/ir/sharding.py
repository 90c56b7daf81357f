"""Sharding: how a program and its arrays lie on a mesh of devices."""

from __future__ import annotations

from typing import NamedTuple

from hlow.errors import UnsupportedError

MAX_DEVICES = 1 << 20
NEEDS_PARTITIONING = "needs automatic partitioning, which hlow lacks; write the work of each device with jax.shard_map"


class MeshAxis(NamedTuple):
    """Partition p is at `p // stride % size` along it."""

    name: str
    size: int
    stride: int


Sharding = tuple[tuple[MeshAxis, ...], ...]  # for each axis of an array, those of the mesh that split it, major first


class Partitioning(NamedTuple):
    """`is_automatic` says that the program is of whole arrays, and leaves it to the compiler to split the work."""

    replicas: int = 1
    partitions: int = 1
    is_automatic: bool = False
    # Where a program of shards was made from one of whole arrays: how its parameters and results are split.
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
