"""This process as a rank of an MPI job: how it meets the others, and how it learns that one has gone.

MPI's collectives wait for ever for a rank that never comes. So a group first has a rendezvous, a non-blocking
handshake, and meanwhile listens for the exit notice that each rank sends when it fails or exits. A rank that is killed
can send none, but then the launcher ends the job.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hlow.errors import ArgumentError, DeviceError, ExecutionError
from hlow.system.launcher import ABSENCE, is_under_hydra, join_seconds

try:
    from mpi4py import MPI as MPI
except (ImportError, RuntimeError) as error:
    raise DeviceError(f'mpiexec needs mpi4py and an MPI: pip install ".[mpi]" in hlow\'s folder ({error})') from None

T = TypeVar("T")
_EAGER_POLLS = 200
_BUSY_SECONDS = 0.05  # of a wait, before it begins to sleep
_SHORT_SLEEP, _LONG_SLEEP = 1e-4, 1e-3  # seconds
_GRACE_SECONDS = 15.0  # at most, for the other ranks to report a failure, before the job is aborted
_FLUSH_SECONDS = 1.0  # for the launcher to pass their reports on
_LONGEST_REASON = 500
_ARRIVAL, _EXIT, _REPORTED = range(3)  # the tags of notices


class Member(NamedTuple):
    """One of the job's devices."""

    rank: int
    id: int  # in the whole job


Members = frozenset[Member]


@functools.cache
def world() -> Rank:
    return Rank()


class Rank:
    """Each set of devices has its own communicator, so a rank's devices can be in different collectives at once."""

    def __init__(self) -> None:
        self.number: int = MPI.COMM_WORLD.rank
        self.count: int = MPI.COMM_WORLD.size
        self.one_each = tuple(Member(rank, rank) for rank in range(self.count))
        self._notices = _copy_of_world()  # copies, to keep clear of the user's own messages
        self._parent = MPI.COMM_WORLD.Dup()
        self._comms: dict[Members, Any] = {frozenset(self.one_each): MPI.COMM_WORLD.Dup()}
        self._handshakes: Counter[frozenset[int]] = Counter()  # by the ranks that had them
        self._arrivals: defaultdict[Members, set[int]] = defaultdict(set)  # at a group that has no communicator yet
        self._gone: dict[int, int] = {}  # for each rank that has exited, how many handshakes it had with this one
        self._failure: str | None = None
        self._silent = {self.number}  # the ranks that will print no more
        self._unfinished: list[object] = []  # requests, and memory that MPI may yet touch
        self._device_locks: dict[Member, threading.RLock] = {}
        self._lock = threading.RLock()  # never held during a wait
        atexit.register(self._leave, os.getpid())

    def all_gathered(self, value: T) -> list[T]:
        """Each rank's value. Every rank must ask at once."""
        with self.holding([self.one_each[self.number]]), self.reporting_failure():
            values: list[T] = self.rendezvous(frozenset(self.one_each), 0).allgather(value)
        return values

    def agree(self, digest: str) -> None:
        """Check that every rank is at this point, with this digest."""
        if len(set(self.all_gathered(digest))) > 1:
            raise ArgumentError(f"rank {self.number}: the ranks hold different programs, or counts of replicas")

    @contextmanager
    def holding(self, devices: Iterable[Member]) -> Iterator[None]:
        """Keep other threads' programs off these devices."""
        with ExitStack() as stack:
            for device in sorted(devices):
                stack.enter_context(self._device_locks.setdefault(device, threading.RLock()))
            yield

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """After an exception, tell the other ranks that this one cannot go on."""
        try:
            yield
        except BaseException as error:
            self._fail(error)
            raise

    def rendezvous(self, group: Members, tag: int, *, is_urgent: bool = True) -> Any:
        """Wait until all of a group's ranks have come, with one tag. Gives their communicator, in the job's order."""
        with self.reporting_failure():
            ranks = frozenset(member.rank for member in group)
            if group not in self._comms:
                self._comms[group] = self._connect(group, ranks)
            comm, extremes = self._comms[group], np.array([tag, -tag], np.int64)
            self._begin_handshake(ranks)
            request = comm.Iallreduce(MPI.IN_PLACE, extremes, MPI.MAX)
            try:
                self._wait(request.Test, ranks, is_urgent)
            except BaseException:
                self._unfinished.append((request, extremes))
                raise
            if extremes[0] != -extremes[1]:
                raise ExecutionError("the ranks have come to different collectives")
        return comm

    def _connect(self, group: Members, ranks: frozenset[int]) -> Any:
        """MPI has no way to make a part of the job's communicator without blocking, so its ranks first send notices."""
        self._begin_handshake(ranks)
        sent = [self._notices.isend(group, rank, _ARRIVAL) for rank in ranks]
        self._unfinished += sent

        def have_arrived() -> bool:
            self._listen()
            return self._arrivals[group] == ranks and MPI.Request.Testall(sent)

        self._wait(have_arrived, ranks, is_urgent=False)
        everyone = self._parent.Get_group()
        chosen = everyone.Incl(sorted(ranks))
        comm = self._parent.Create_group(chosen, min(group).id)  # groups that connect at once have no device in common
        everyone.Free()
        chosen.Free()
        return comm

    def _begin_handshake(self, ranks: frozenset[int]) -> None:
        with self._lock:
            if self._failure:
                raise ExecutionError(self._failure)
            self._handshakes[ranks] += 1

    def _wait(self, is_done: Callable[[], bool], ranks: frozenset[int], is_urgent: bool) -> None:
        if any(is_done() for _ in range(_EAGER_POLLS)):
            return
        start = time.monotonic()
        while not is_done():
            self._listen()
            for rank in ranks.intersection(self._gone):
                if self._gone[rank] < self._handshakes_with(rank):
                    raise ExecutionError(f"rank {rank} has exited, and rank {self.number} still needs it")
            if time.monotonic() - start > _BUSY_SECONDS:
                time.sleep(_LONG_SLEEP)
            elif is_urgent:
                os.sched_yield()
            else:
                time.sleep(_SHORT_SLEEP)  # the program needs the processor

    def _handshakes_with(self, rank: int) -> int:
        with self._lock:
            return sum(count for ranks, count in self._handshakes.items() if rank in ranks)

    def _listen(self) -> None:
        self._receive_notices()
        if self._failure:
            raise ExecutionError(self._failure)

    def _receive_notices(self) -> None:
        status = MPI.Status()
        with self._lock:
            while message := self._notices.improbe(status=status):
                if status.tag == _ARRIVAL:
                    self._arrivals[message.recv()].add(status.source)
                else:
                    self._gone[status.source], failure = message.recv()
                    self._failure = self._failure or failure
                    if status.tag == _REPORTED or not failure:
                        self._silent.add(status.source)

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            if self._failure is None:
                reason = getattr(error, "message", None) or f"{type(error).__name__}: {error}"
                self._failure = f"rank {self.number} failed: {reason}"[:_LONGEST_REASON]
                self._send_exit_notice()

    def _send_exit_notice(self, tag: int = _EXIT) -> None:
        for rank in range(self.count):
            if rank != self.number:
                self._unfinished.append(self._notices.isend((self._handshakes_with(rank), self._failure), rank, tag))

    def _leave(self, process: int) -> None:
        if MPI.Is_finalized() or process != os.getpid():
            return
        if uncaught := getattr(sys, "last_value", None):
            self._fail(uncaught)
        if self._failure is None:
            self._send_exit_notice()
            MPI.Request.Waitall(self._unfinished)  # type: ignore[arg-type]
            return
        try:
            self._await_reports()
        finally:
            _abort(process)

    def _await_reports(self) -> None:
        """A rank hears of a failure only at its next collective, and may be compiling until then."""
        sys.stdout.flush()
        self._send_exit_notice(_REPORTED)
        deadline = time.monotonic() + _GRACE_SECONDS
        while len(self._silent) < self.count and time.monotonic() < deadline:
            self._receive_notices()
            time.sleep(_LONG_SLEEP)


def _copy_of_world() -> Any:
    """Wait for every rank to join, unless one is known to have exited or is too late."""
    limit, start = join_seconds(), time.monotonic()
    copy, request = MPI.COMM_WORLD.Idup()
    try:
        while not request.Test():
            waited = time.monotonic() - start
            if waited > _BUSY_SECONDS and (rank := _absent_rank()):
                raise ExecutionError(f"rank {rank} has exited without joining the job, and the others still need it")
            if 0 < limit < waited:
                raise ExecutionError(f"some rank has not joined the job after {limit} s (HLOW_JOIN_SECONDS)")
            time.sleep(min(waited / 10, _BUSY_SECONDS))
    except BaseException:
        atexit.register(_abort, os.getpid())
        raise
    return copy


def _absent_rank() -> str | None:
    try:
        return MPI.Lookup_name(ABSENCE) if is_under_hydra() else None
    except MPI.Exception:
        return None


def _abort(process: int) -> None:
    """Finalising would wait for ranks that may be busy for hours."""
    if not MPI.Is_finalized() and process == os.getpid():
        sys.stdout.flush()
        time.sleep(_FLUSH_SECONDS)
        MPI.COMM_WORLD.Abort(1)
