"""Replicas on Python's threads, for a program that needs Python: for its arguments, its host calls or its device."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hlow.errors import ExecutionError, HlowError
from hlow.ir import Dims
from hlow.ir.trees import Array
from hlow.llvm.runtime_functions import WORD, Function, address_in, addresses_of
from hlow.llvm.structs import CACHE_LINE, Words
from hlow.passes.sharding.primitives import Collective
from hlow.runtime.collectives import rendezvous
from hlow.runtime.collectives.communicator import Communicator
from hlow.runtime.collectives.members import FAULTS, THREAD_LOCALS, fault_of
from hlow.runtime.collectives.transfers import communicate, loaded_transfer
from hlow.system.cancellation import Stopper
from hlow.system.resources import usable_threads

T = TypeVar("T")
_PATIENCE = 0.5  # seconds: after a failure, a replica that is busy for longer is left to end by itself
_LIBC = ctypes.PyDLL(None)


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


class Clique:
    """The replicas of one run."""

    def __init__(self, count: int, connect: Callable[[int, Clique], Communicator]) -> None:
        self.count, self._connect = count, connect
        self.changed = threading.Condition()
        self.results: dict[int, Any] = {}  # of the replicas that have ended
        self.failure: BaseException | None = None
        self._stopper = Stopper()
        self._brought: dict[int, Any] = {}
        self._memory = Words([0] * ((rendezvous.clique_bytes(count) + CACHE_LINE) // WORD))
        self.native = rendezvous.Clique(self._memory.address + -self._memory.address % CACHE_LINE)
        _call(rendezvous.open_clique, self.native.address, count, usable_threads())

    def start(self, jobs: Sequence[Callable[[], object]]) -> None:
        try:
            for i, job in enumerate(jobs):
                threading.Thread(target=self.work, args=(i, job), name=f"hlow replica {i}", daemon=True).start()
        except RuntimeError:
            raise ExecutionError(f"the system cannot start a thread for each of {self.count} replicas") from None

    def has_ended(self) -> bool:
        return len(self.results) == self.count

    def work(self, number: int, job: Callable[[], object]) -> None:
        result, member = None, self.native.member(number)
        _LIBC.pthread_setspecific(ctypes.c_ulong(THREAD_LOCALS.member_key), ctypes.c_void_p(member.address))
        communicator = self._connect(number, self)
        try:
            with self._stopper.watching(), communicator.in_use():
                result = job()
        except BaseException as error:
            if isinstance(error, HlowError) and not self.failure:
                error.message = f"replica {communicator.number}: {error.message}"
            self.fail(error)
        _call(rendezvous.end, member.address)
        with self.changed:
            self.results[number] = result
            self.changed.notify_all()

    def fail(self, error: BaseException) -> None:
        with self.changed:
            self.failure = self.failure or error
            self._stopper.stop()
            _call(rendezvous.fail, self.native.address)
            self.changed.notify_all()

    def delegate(
        self, collective: Collective, group: Dims, number: int, own: T, lead: Callable[[dict[int, T]], None]
    ) -> None:
        """The last of the group to come calls `lead` with what each has brought, and the others wait for that."""
        member, numbers = self.native.member(number), Words([len(group), *group])
        member.group, self._brought[number] = numbers.address, own
        if _call(rendezvous.meet, member.address, rendezvous.tag_for(f"{collective.text} {group}")):
            try:
                lead({each: self._brought[each] for each in group})
            except BaseException as error:
                self.fail(error)
                raise
            finally:
                _call(rendezvous.dismiss, member.address)
        if member.fault:
            raise fault_of(member)
        if self.failure:
            raise ExecutionError(FAULTS[rendezvous.Fault.ANOTHER_FAILED])


class _InProcessCommunicator(Communicator):
    """For a GPU or the interpreter. A CPU program does without: see `members`."""

    def __init__(self, number: int, clique: Clique) -> None:
        super().__init__(number)
        self.clique = clique

    def communicate(self, collective: Collective, group: Dims, operand: Array, result: Array) -> None:
        member, transfer = self.clique.native.member(self.number), loaded_transfer(collective, self.clique.count)
        _call(communicate, member.address, transfer.address, address_in(operand), address_in(result), 0)
        if member.fault:
            raise fault_of(member)


def _call(function: Function, *words: int) -> int:
    """Call a runtime function, without the GIL."""
    result: int = _native_functions()[function](*map(ctypes.c_int64, words))
    return result


@functools.cache
def _native_functions() -> dict[Function, Any]:
    functions = (
        rendezvous.open_clique,
        rendezvous.meet,
        rendezvous.dismiss,
        rendezvous.end,
        rendezvous.fail,
        communicate,
    )
    return dict(zip(functions, map(ctypes.CFUNCTYPE(ctypes.c_int64), addresses_of(*functions))))
