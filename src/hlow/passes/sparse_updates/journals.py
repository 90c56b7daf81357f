"""Journals: a counted loop's record of the regions that it writes, by which its updates can be found and undone."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.ir import Node, build
from hlow.ir.dtypes import S32
from hlow.passes.sparse_updates.commits import State
from hlow.passes.sparse_updates.memory import GAINED
from hlow.passes.sparse_updates.regions import Member, Region, Start


class Journal:
    """For one array. Each trip writes `regions`, which held the `old` elements when it began."""

    def __init__(self, regions: Sequence[Region], old: Sequence[Node], trips: int) -> None:
        self.regions, self.old, self.trips = regions, old, trips
        self.entries = list(dict.fromkeys([*old, *(x for each in regions for x in each.starts if isinstance(x, Node))]))
        trip = build.parameter(GAINED, build.constant(0, S32).shape)
        self.state = [State(build.constant(0, S32), trip, trip + 1)]
        for entry in self.entries:
            log = build.parameter(GAINED, entry.shape.with_dims((trips, *entry.dims)))
            written = _row(log, trip).write(log, build.reshape(entry, (1, *entry.dims)))
            self.state.append(State(build.full(log.shape, 0), log, written))

    def all_regions(self, logs: Sequence[Node]) -> list[Region]:
        """Given the loop's results for `state`, what all of its trips wrote."""
        logged = dict(zip(self.entries, logs[1:]))

        def stacked(start: Start) -> Start:
            return (
                Member(start.axis + 1)
                if isinstance(start, Member)
                else logged[start]
                if isinstance(start, Node)
                else start
            )

        return [Region(x.dims, x.sizes, tuple(map(stacked, x.starts)), (self.trips, *x.batch)) for x in self.regions]

    def undone(self, array: Node, logs: Sequence[Node]) -> Node:
        def undo(count: Node, array: Node, *inside: Node) -> list[Node]:
            trip = self.trips - 1 - count
            logged = {x: build.reshape(_row(log, trip).read(log), x.dims) for x, log in zip(self.entries, inside)}
            for x, old in zip(self.regions, self.old):
                array = x.with_starts(logged).write(array, logged[old])
            return [count + 1, array]

        return build.loop([build.constant(0, S32), array], lambda count, *_: count < self.trips, undo, logs[1:])[1]


def _row(log: Node, trip: Node) -> Region:
    return Region.of(log.dims, (1, *log.dims[1:]), [trip] * len(log.dims))
