"""Replicas as threads of one process. Each copies what it needs straight out of the others' memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hlow.errors import ExecutionError, HlowError
from hlow.ir import Dims
from hlow.ir.trees import Array
from hlow.passes.sharding.primitives import Transfer
from hlow.runtime.collectives.link import Link
from hlow.system.cancellation import Stopper

T = TypeVar("T")
_PATIENCE = 0.5  # seconds: after a failure, a replica that is busy for longer is left to end by itself


def run_together(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run each job as a replica. If one fails, the rest stop at a loop or a collective, and its error is raised."""
    team = _Team(len(jobs))
    try:
        team.start(jobs)
        with team.changed:
            team.changed.wait_for(lambda: team.failure or team.has_ended())
    except BaseException as interruption:
        team.fail(interruption)
        raise
    finally:
        with team.changed:
            team.changed.wait_for(team.has_ended, _PATIENCE)
    if team.failure:
        raise team.failure
    return [team.results[number] for number in range(len(jobs))]


@dataclass
class _Meeting:
    leaving: threading.Barrier
    given: dict[int, Array] = field(default_factory=dict)


class _Team:
    def __init__(self, count: int) -> None:
        self.count = count
        self.changed = threading.Condition()
        self.results: dict[int, Any] = {}  # of the replicas that have ended
        self.meetings: dict[tuple[str, Dims], _Meeting] = {}  # those that still lack a member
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
            with self._stopper.watching(), _ThreadLink(number, self).in_use():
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

    def meet(self, transfer: Transfer, group: Dims, number: int, given: Array) -> _Meeting:
        """Wait for the whole group. Once this returns, it returns for every member."""
        with self.changed:
            if not self.failure:
                if (key := (transfer.text, group)) not in self.meetings:
                    self.meetings[key] = _Meeting(threading.Barrier(len(group)))
                meeting = self.meetings[key]
                meeting.given[number] = given
                if len(meeting.given) == len(group):
                    del self.meetings[key]
                    self.changed.notify_all()
                self.changed.wait_for(lambda: len(meeting.given) == len(group) or self.failure or self._is_stuck())
                if len(meeting.given) == len(group):
                    return meeting
                absent = next(member for member in group if member not in meeting.given)
                del meeting.given[number]  # its memory is about to go
                if not self.failure:
                    reason = "has ended" if absent in self.results else "waits in another"
                    raise ExecutionError(f"this collective needs replica {absent}, which {reason}")
            raise ExecutionError("another replica has failed")

    def _is_stuck(self) -> bool:
        return len(self.results) + sum(len(meeting.given) for meeting in self.meetings.values()) >= self.count


class _ThreadLink(Link):
    def __init__(self, number: int, team: _Team) -> None:
        super().__init__(number)
        self.team = team

    def move(self, transfer: Transfer, group: Dims, given: Array, result: Array) -> None:
        meeting, place = self.team.meet(transfer, group, self.number, given), group.index(self.number)
        try:
            if transfer.kind in ("broadcast", "shift"):
                result[:] = meeting.given[group[place - 1 if transfer.kind == "shift" else 0]]
                return
            for row, member in zip(result.reshape(len(group), -1), group):
                theirs = meeting.given[member]
                row[:] = theirs if transfer.kind == "gather" else theirs.reshape(len(group), -1)[place]
        finally:
            meeting.leaving.wait()  # until nobody reads `given`
