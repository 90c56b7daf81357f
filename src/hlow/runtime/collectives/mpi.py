"""Replicas as the ranks of an MPI job. In XLA: MpiCommunicator.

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
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hlow.errors import ArgumentError, DeviceError, ExecutionError
from hlow.ir import Dims, DType, Op
from hlow.ir.trees import Array
from hlow.passes.sharding.primitives import Collective
from hlow.passes.sharding.replica_groups import Groups
from hlow.runtime.collectives.communicator import Communicator
from hlow.system.launcher import ABSENCE, is_under_hydra, join_seconds

try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    raise DeviceError(f'mpiexec needs mpi4py and an MPI: pip install ".[mpi]" in hlow\'s folder ({error})') from None

_SUMS = {Op.ADD: MPI.SUM, Op.MULTIPLY: MPI.PROD}
_BITS = {Op.AND: MPI.BAND, Op.OR: MPI.BOR, Op.XOR: MPI.BXOR}
_ORDERS = {Op.MAXIMUM: MPI.MAX, Op.MINIMUM: MPI.MIN}
# MPI's maximum of floats loses NaNs, and some MPIs compare unsigned numbers as signed, or saturate short ones.
_REDUCTIONS = {
    **dict.fromkeys((DType.F32, DType.F64), _SUMS),
    **dict.fromkeys((DType.U32, DType.U64), _SUMS | _BITS),
    **dict.fromkeys((DType.S32, DType.S64), _SUMS | _BITS | _ORDERS),
}
_BY_NAME = {op.text: reduction for op, reduction in _REDUCTIONS[DType.S32].items()}
_EAGER_POLLS = 200
_BUSY_SECONDS = 0.05  # of a wait, before it begins to sleep
_SHORT_SLEEP, _LONG_SLEEP = 1e-4, 1e-3  # seconds
_GRACE_SECONDS = 1.0  # for the other ranks to report a failure, before the job is aborted
_LONGEST_REASON = 500


@functools.cache
def world() -> Rank:
    return Rank()


class Rank(Communicator):
    def __init__(self) -> None:
        super().__init__(MPI.COMM_WORLD.rank)
        self.count: int = MPI.COMM_WORLD.size
        self._everyone = tuple(range(self.count))
        self._exit_notices = _copy_of_world()  # copies, to keep clear of the user's own messages
        self._comms: dict[Dims, Any] = {self._everyone: MPI.COMM_WORLD.Dup()}
        self._known: set[Groups] = {(self._everyone,)}
        self._handshakes: Counter[Dims] = Counter()
        self._gone: dict[int, int] = {}  # for each rank that has exited, how many handshakes it had with this one
        self._failure: str | None = None
        self._unfinished: list[object] = []  # requests, and memory that MPI may yet touch
        self._lock = threading.RLock()
        atexit.register(self._leave, os.getpid())

    @staticmethod
    def reduces(op: Op, dtype: DType) -> bool:
        return op in _REDUCTIONS.get(dtype, ())

    def agree(self, digest: str) -> None:
        """Check that every rank is at this point, with this digest."""
        with self._lock:
            if not self._shake_hands(self._everyone, int(digest[:15], 16)):
                raise ArgumentError(f"rank {self.number}: the ranks hold different programs, or counts of replicas")

    def connect(self, collectives: Iterable[Collective]) -> None:
        """Make an MPI communicator for each group. Every rank must do so at once."""
        for collective in collectives:
            if collective.groups not in self._known:
                with self.in_use():
                    self.rendezvous(self._everyone, collective)
                    group = collective.group_of.get(self.number, (self.number,))
                    made = self._comms[self._everyone].Split(group[0], group.index(self.number))
                    self._comms[group] = self._comms.get(group, made)
                    self._known.add(collective.groups)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock, super().in_use():
            try:
                yield
            except BaseException as error:
                self.fail(error)
                raise

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks that this one cannot go on."""
        if self._failure is None:
            reason = getattr(error, "message", None) or f"{type(error).__name__}: {error}"
            self._failure = f"rank {self.number} failed: {reason}"[:_LONGEST_REASON]
            self._send_exit_notice(self._failure)

    def communicate(self, collective: Collective, group: Dims, operand: Array, result: Array) -> None:
        self.rendezvous(group, collective)
        comm = self.mpi_comm(group)
        if collective.kind == "all-reduce":
            is_in_place = np.may_share_memory(operand, result)
            comm.Allreduce(MPI.IN_PLACE if is_in_place else operand, result, _BY_NAME[collective.reducer])
            return
        operand, result = operand.view(np.uint8), result.view(np.uint8)
        place = comm.rank
        if collective.kind == "all-gather":
            comm.Allgather(operand, result)
        elif collective.kind == "all-to-all":
            comm.Alltoall(operand, result)
        elif collective.kind == "broadcast":
            if place == 0:
                result[:] = operand
            comm.Bcast(result)
        else:
            comm.Sendrecv(operand, (place + 1) % len(group), recvbuf=result, source=(place - 1) % len(group))

    def mpi_comm(self, group: Dims) -> Any:
        return self._comms[group]

    def rendezvous(self, group: Dims, collective: Collective) -> None:
        if not self._shake_hands(group, collective.tag):
            raise ExecutionError("the ranks have come to different collectives")

    def _shake_hands(self, group: Dims, tag: int) -> bool:
        """Wait for the whole group, and tell whether all have this tag."""
        if self._failure:
            raise ExecutionError(self._failure)
        extremes = np.array([tag, -tag], np.int64)
        request = self._comms[group].Iallreduce(MPI.IN_PLACE, extremes, MPI.MAX)
        self._handshakes[group] += 1
        try:
            self._wait(request, group)
        except BaseException as error:
            self._unfinished.append((request, extremes))
            self.fail(error)
            raise
        return bool(extremes[0] == -extremes[1])

    def _wait(self, request: Any, group: Dims) -> None:
        if any(request.Test() for _ in range(_EAGER_POLLS)):
            return
        start = time.monotonic()
        while not request.Test():
            self._listen()
            for rank, count in self._gone.items():
                if rank in group and count < self._handshakes_with(rank):
                    raise ExecutionError(f"rank {rank} has exited, and rank {self.number} still needs it")
            if self._failure:
                raise ExecutionError(self._failure)
            if time.monotonic() - start > _BUSY_SECONDS:
                time.sleep(_LONG_SLEEP)
            elif self.holds_up_the_program():
                os.sched_yield()
            else:
                time.sleep(_SHORT_SLEEP)  # the program needs the processor

    def _handshakes_with(self, rank: int) -> int:
        return sum(count for group, count in self._handshakes.items() if rank in group)

    def _listen(self) -> None:
        status = MPI.Status()
        while message := self._exit_notices.Improbe(status=status):
            message.Recv(text := bytearray(status.Get_count()))
            count, _, failure = text.decode(errors="replace").partition(" ")
            self._gone[status.source] = int(count)
            if failure:
                self._failure = self._failure or failure
                raise ExecutionError(self._failure)

    def _send_exit_notice(self, failure: str) -> None:
        for rank in self._everyone:
            if rank != self.number:
                text = f"{self._handshakes_with(rank)} {failure}".encode(errors="replace")
                self._unfinished.append(self._exit_notices.Isend(text, rank))

    def _leave(self, process: int) -> None:
        if MPI.Is_finalized() or process != os.getpid():
            return
        if uncaught := getattr(sys, "last_value", None):
            self.fail(uncaught)
        if self._failure is None:
            self._send_exit_notice("")
            MPI.Request.Waitall(self._unfinished)  # type: ignore[arg-type]
            return
        _abort(process)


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
        time.sleep(_GRACE_SECONDS)
        MPI.COMM_WORLD.Abort(1)
