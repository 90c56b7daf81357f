"""A program whose devices are spread over ranks of an MPI job. In XLA: MpiCommunicator.

The devices of one rank are threads. Those in a group meet first, and one of them then goes to MPI for all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from hlow.ir import Dims
from hlow.ir.trees import Array
from hlow.passes.sharding.primitives import Collective
from hlow.runtime.collectives.communicator import Communicator, current
from hlow.runtime.collectives.mpi import Member, Rank
from hlow.runtime.collectives.mpi_transfers import Transfers
from hlow.runtime.collectives.threads import run_together

if TYPE_CHECKING:
    from hlow.runtime.collectives.threads import Clique

T = TypeVar("T")


class Spread:
    """Replica `i` runs on `members[i]`.

    `gpus` has each one's `nccl.gpu_behind`. With it, ranks compile the program when they like and need not meet.
    """

    def __init__(self, rank: Rank, members: Sequence[Member], gpus: Sequence[str | None] | None = None) -> None:
        self.rank, self.members, self.gpus = rank, tuple(members), gpus
        self.own = [number for number, member in enumerate(members) if member.rank == rank.number]
        self.group = functools.cache(functools.partial(Group, rank.number, self.members, self.own))
        self._alone = RankCommunicator(self, 0, None) if len(self.own) == 1 else None

    def run(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Run a job as each of this rank's replicas."""
        with self.rank.holding(self.members[number] for number in self.own), self.rank.reporting_failure():
            if self._alone:
                with self._alone.in_use():
                    return [jobs[0]()]
            reporting = [self.rank.reporting_failure()(job) for job in jobs]  # at once, since others may wait in MPI
            return run_together(reporting, functools.partial(RankCommunicator, self))

    def broadcast(self, x: Array) -> Array:
        """The first replica's array, outside any program. Each of the others gives one like it."""
        collective = Collective("", "broadcast", (tuple(range(len(self.members))),), "u8", x.nbytes)
        data = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
        (result,) = self.run([lambda: current().run(collective, data, np.empty_like(data))])
        return result.view(x.dtype).reshape(x.shape)


class Group:
    """A collective's group, as one rank sees it."""

    def __init__(self, rank: int, members: Sequence[Member], own: Sequence[int], replicas: Dims) -> None:
        self.members = tuple(members[number] for number in replicas)
        self.unordered = frozenset(self.members)
        self.tag = hash(tuple(member.id for member in self.members)) % (1 << 31)
        ranks = {rank: i for i, rank in enumerate(sorted({member.rank for member in self.members}))}
        self.owners = [ranks[member.rank] for member in self.members]
        # For each of this rank's threads in it, its place.
        self.places = {own.index(number): i for i, number in enumerate(replicas) if members[number].rank == rank}


class RankCommunicator(Communicator):
    def __init__(self, spread: Spread, thread: int, clique: Clique | None) -> None:
        super().__init__(spread.own[thread])
        self.spread, self._thread, self._clique = spread, thread, clique

    def communicate(self, collective: Collective, group: Dims, operand: Array, result: Array) -> None:
        def transfer(comm: Any, arrays: dict[int, tuple[Array, Array]]) -> None:
            operands, results = ({place: pair[i] for place, pair in arrays.items()} for i in (0, 1))
            Transfers(comm, self.spread.group(group).owners).run(collective, operands, results)

        self.meet(collective, group, (operand, result), transfer)

    def meet(self, collective: Collective, group: Dims, own: T, then: Callable[[Any, dict[int, T]], object]) -> None:
        """Wait for the whole group. One thread of each rank calls `then`, with what each place there has brought."""
        seen, is_urgent = self.spread.group(group), self.holds_up_the_program()

        def lead(brought: dict[int, T]) -> None:
            comm = self.spread.rank.rendezvous(seen.unordered, collective.tag << 31 | seen.tag, is_urgent=is_urgent)
            then(comm, {place: brought[thread] for thread, place in seen.places.items()})

        if self._clique is None or len(seen.places) == 1:
            lead({self._thread: own})
        else:
            self._clique.delegate(collective, tuple(seen.places), self._thread, own, lead)
