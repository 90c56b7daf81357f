"""Launching a CPU program on several devices with no Python: the caller runs the first, and lasting threads the rest.

This is for a program whose only host calls are collectives. Any other needs Python's own threads: see `threads`.
"""

from __future__ import annotations

import os

from hlow.backends.cpu.runtime.abi import RunStatus
from hlow.backends.cpu.runtime.context import ProgramSettings
from hlow.backends.cpu.runtime.invocation import arena_bytes, run_program, status_of_python
from hlow.backends.cpu.runtime.thread_pool import PTHREAD_OBJECT, start_thread
from hlow.llvm.runtime_functions import WORD, RuntimeFunction
from hlow.llvm.structs import CACHE_LINE, Bytes, Field, Struct
from hlow.llvm.values import Value
from hlow.runtime.collectives.launches import Launch
from hlow.runtime.collectives.members import THREAD_LOCALS, Replication, run_member
from hlow.runtime.collectives.rendezvous import (
    Clique,
    Fault,
    Member,
    clique_bytes,
    end,
    fail,
    join,
    open_clique,
    spin_until,
)


class DeviceThread(Struct):
    member = Field(atomic=True)  # that it is to run, or 0
    launch = Field()
    next = Field()
    mutex = Bytes(PTHREAD_OBJECT)
    wakeup = Bytes(PTHREAD_OBJECT)


class IdleThreads(Struct):
    """A stack, so that a device keeps its thread, and so its caches, from one launch to the next."""

    lock = Field(atomic=True)
    first = Field()
    count = Field()
    started = Field(atomic=True)  # idle or not


_IDLE = IdleThreads.singleton()
os.register_at_fork(after_in_child=_IDLE.clear)


def has_threads(k: RuntimeFunction, devices: Value) -> Value:
    """Whether a launch on so many devices is sure of its threads, once other launches have ended."""
    idle = _IDLE.seen_by(k)
    with k.when(idle.started < devices - 1), k.spin_locked(_IDLE.seen_by(k)):
        k.call(_have_idle, devices - 1)
    return k.word(idle.started) >= devices - 1


def launch(k: RuntimeFunction, address: Value) -> Value:
    """Run every device, and give a RunStatus. OUT_OF_MEMORY says that nothing has run, for want of threads."""
    job = Launch(address)
    replication = Replication(ProgramSettings(job.settings).replication)
    count, idle = replication.count, _IDLE.seen_by(k)
    first, last = k.variable(k.word(0)), k.variable(k.word(0))
    with k.spin_locked(_IDLE.seen_by(k)), k.when(k.call(_have_idle, count - 1).ne(0)):
        first.set(idle.first)
        with k.loop(1, count):
            last.set(idle.first)
            idle.fill(first=DeviceThread(last.get()).next, count=idle.count - 1)
    k.return_if(first.get().eq(0), RunStatus.OUT_OF_MEMORY)
    clique = Clique(k.stack(k.word(clique_bytes(count)) // WORD, CACHE_LINE))
    job.clique = clique.address
    k.call(open_clique, clique.address, count, ProgramSettings(job.settings).processors)
    k.call(_hand_out, address, first.get())
    key = THREAD_LOCALS.seen_by(k).member_key
    outer = k.call("pthread_getspecific", key)  # a callback or a signal's handler may be the caller
    k.call(_run, address, clique.member(0).address)
    k.call("pthread_setspecific", key, outer)
    k.call(join, clique.address)
    with k.spin_locked(_IDLE.seen_by(k)):
        DeviceThread(last.get()).next = idle.first
        idle.fill(first=first.get(), count=idle.count + count - 1)
    k.return_if(clique.has_failed.eq(0), RunStatus.OK)
    has_raised = clique.member(0).is_interrupted.ne(0)
    with k.loop(0, count) as number, k.when(~has_raised & (clique.member(number).fault > Fault.ANOTHER_FAILED)):
        k.return_(status_of_python(k, replication.raiser, clique.member(number).address, 1))
    return k.word(RunStatus.INTERRUPTED)


def _hand_out(k: RuntimeFunction, address: Value, first: Value) -> None:
    clique, rest = Clique(Launch(address).clique), k.variable(first)
    with k.loop(1, clique.count) as number:
        thread = DeviceThread(rest.get())
        k.call("pthread_mutex_lock", thread.mutex)
        thread.fill(launch=address, member=clique.member(number).address)
        k.call("pthread_mutex_unlock", thread.mutex)
        k.call("pthread_cond_signal", thread.wakeup)
        rest.set(thread.next)


def _run(k: RuntimeFunction, address: Value, member_address: Value) -> None:
    job, member = Launch(address), Member(member_address)
    settings = ProgramSettings(job.settings)
    inputs = job.addresses + member.number * (job.input_count + job.output_count) * WORD
    outputs, arena = inputs + job.input_count * WORD, job.arenas + member.number * arena_bytes(settings)
    k.call("pthread_setspecific", THREAD_LOCALS.seen_by(k).member_key, member_address)
    with k.when(run_program(k, settings, k.address_of(run_member), 0, inputs, outputs, arena).ne(RunStatus.OK)):
        k.call(fail, member.clique)
    k.call(end, member_address)


def _have_idle(k: RuntimeFunction, count: Value) -> Value:
    idle = _IDLE.seen_by(k)
    with k.loop(idle.count, count):
        thread = DeviceThread(k.call("calloc", DeviceThread.nbytes, 1))
        k.return_if(thread.address.eq(0), 0)
        k.call("pthread_mutex_init", thread.mutex, 0)
        k.call("pthread_cond_init", thread.wakeup, 0)
        with k.when(~start_thread(k, _work, thread.address)):
            k.call("free", thread.address)
            k.return_(0)
        thread.next = idle.first
        idle.fill(first=thread.address, count=idle.count + 1, started=idle.started + 1)
    return k.word(1)


def _work(k: RuntimeFunction, address: Value) -> None:
    thread = DeviceThread(address)
    with k.repeat():
        with k.when(thread.member.eq(0)):
            k.call("pthread_mutex_lock", thread.mutex)
            with k.repeat() as leave_if:
                leave_if(thread.member.ne(0))
                k.call("pthread_cond_wait", thread.wakeup, thread.mutex)
            k.call("pthread_mutex_unlock", thread.mutex)
        member = Member(thread.member)
        may_spin = Clique(member.clique).is_crowded.eq(0)
        thread.member = 0
        k.call(_run, thread.launch, member.address)
        with k.when(may_spin):
            spin_until(k, lambda: thread.member.ne(0))
