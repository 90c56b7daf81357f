"""Replicas as threads of one process, which copy straight out of each other's memory. In XLA: InProcessCommunicator."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hlow.errors import ExecutionError, HlowError
from hlow.ir import Dims
from hlow.ir.trees import Array
from hlow.passes.sharding.primitives import Collective
from hlow.runtime.collectives.communicator import Communicator
from hlow.system.cancellation import Stopper

T = TypeVar("T")
_PATIENCE = 0.5  # seconds: after a failure, a replica that is busy for longer is left to end by itself
_ANOTHER_FAILED = "another replica has failed"


def run_together(
    jobs: Sequence[Callable[[], T]], connect: Callable[[int, Clique], Communicator] | None = None
) -> list[T]:
    """Run each job as a replica. If one fails, the rest stop at a loop or a collective, and its error is raised."""
    clique = Clique(len(jobs), connect or _InProcessCommunicator)
    try:
        clique.start(jobs)
        with clique.changed:
            clique.changed.wait_for(lambda: clique.failure or clique.has_ended())
    except BaseException as interruption:
        clique.fail(interruption)
        raise
    finally:
        with clique.changed:
            clique.changed.wait_for(clique.has_ended, _PATIENCE)
    if clique.failure:
        raise clique.failure
    return [clique.results[number] for number in range(len(jobs))]


@dataclass
class _Rendezvous:
    leaving: threading.Barrier
    operands: dict[int, Any] = field(default_factory=dict)  # of the members that have arrived


class Clique:
    """The replicas of one run."""

    def __init__(self, count: int, connect: Callable[[int, Clique], Communicator]) -> None:
        self.count, self._connect = count, connect
        self.changed = threading.Condition()
        self.results: dict[int, Any] = {}  # of the replicas that have ended
        self.pending: dict[tuple[str, Dims], _Rendezvous] = {}  # those that still lack a member
        self.failure: BaseException | None = None
        self._stopper = Stopper()

    def start(self, jobs: Sequence[Callable[[], object]]) -> None:
        try:
            for i, job in enumerate(jobs):
                threading.Thread(target=self.work, args=(i, job), name=f"hlow replica {i}", daemon=True).start()
        except RuntimeError:
            raise ExecutionError(f"the system cannot start a thread for each of {self.count} replicas") from None

    def has_ended(self) -> bool:
        return len(self.results) == self.count

    def work(self, number: int, job: Callable[[], object]) -> None:
        result = None
        try:
            with self._stopper.watching(), self._connect(number, self).in_use():
                result = job()
        except BaseException as error:
            if isinstance(error, HlowError) and not self.failure:
                error.message = f"replica {number}: {error.message}"
            self.fail(error)
        with self.changed:
            self.results[number] = result
            self.changed.notify_all()

    def fail(self, error: BaseException) -> None:
        with self.changed:
            self.failure = self.failure or error
            self._stopper.stop()
            self.changed.notify_all()

    def rendezvous(self, collective: Collective, group: Dims, number: int, operand: object) -> _Rendezvous:
        """Wait for the whole group. Once this returns, it returns for every member."""
        with self.changed:
            if self.failure:
                raise ExecutionError(_ANOTHER_FAILED)
            if (key := (collective.text, group)) not in self.pending:
                self.pending[key] = _Rendezvous(threading.Barrier(len(group)))
            rendezvous = self.pending[key]
            arrived = rendezvous.operands
            arrived[number] = operand
            if len(arrived) == len(group):
                del self.pending[key]
                self.changed.notify_all()
            self.changed.wait_for(lambda: len(arrived) == len(group) or self.failure or self._is_deadlocked())
            if len(arrived) == len(group):
                return rendezvous
            absent = next(member for member in group if member not in arrived)
            del arrived[number]  # its memory is about to go
            if self.failure:
                raise ExecutionError(_ANOTHER_FAILED)
            reason = "has ended" if absent in self.results else "waits in another"
            raise ExecutionError(f"this collective needs replica {absent}, which {reason}")

    def delegate(
        self, collective: Collective, group: Dims, number: int, own: T, lead: Callable[[dict[int, T]], None]
    ) -> None:
        """The group's first member calls `lead` with what each has brought, and the others wait for that."""
        rendezvous = self.rendezvous(collective, group, number, own)
        try:
            if number == group[0]:
                lead(rendezvous.operands)
        except BaseException as error:
            self.fail(error)
            rendezvous.leaving.abort()
            raise
        rendezvous.leaving.wait()

    def _is_deadlocked(self) -> bool:
        return len(self.results) + sum(len(rendezvous.operands) for rendezvous in self.pending.values()) >= self.count


class _InProcessCommunicator(Communicator):
    def __init__(self, number: int, clique: Clique) -> None:
        super().__init__(number)
        self.clique = clique

    def communicate(self, collective: Collective, group: Dims, operand: Array, result: Array) -> None:
        rendezvous = self.clique.rendezvous(collective, group, self.number, operand)
        place = group.index(self.number)
        try:
            if collective.kind in ("broadcast", "permute"):
                source = group[place - 1] if collective.kind == "permute" else group[0]
                result[:] = rendezvous.operands[source]
                return
            for row, member in zip(result.reshape(len(group), -1), group):
                theirs = rendezvous.operands[member]
                row[:] = theirs if collective.kind == "all-gather" else theirs.reshape(len(group), -1)[place]
        finally:
            rendezvous.leaving.wait()  # until nobody reads `operand`
