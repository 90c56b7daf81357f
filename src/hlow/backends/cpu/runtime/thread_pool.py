"""The thread pool, on plain pthreads.

A job's tasks are dealt out in contiguous shares, one to a seat, so that a thread meets the same part of an array from
one kernel to the next. Seat 0 is the caller's. A thread takes tasks from the front of its own share and then from the
back of the others', so the caller never waits for a worker that is still asleep.

The pool does one job at a time: a second caller finds the processors busy anyway, and does its own tasks alone.
"""

from __future__ import annotations

import os
import time

from hlow.backends.cpu import tuning
from hlow.backends.cpu.runtime.abi import Slot
from hlow.backends.cpu.runtime.context import set_flushing, settings_of
from hlow.ir.dtypes import S32
from hlow.llvm.runtime_functions import WORD, Function, RuntimeFunction, Word
from hlow.llvm.structs import CACHE_LINE, Bytes, Field, Struct
from hlow.llvm.values import Value

MOST_THREADS = 256
_STACK_BYTES = 8 << 20
_PTHREAD_OBJECT = 128  # bytes: enough for a mutex, a condition or a thread's attributes anywhere
# A share is one word, so that one instruction claims a task: [seats in the job | end | first].
_BITS = 27
_MOST_TASKS = (1 << _BITS) - 1


class Seat(Struct):
    share = Field(atomic=True)
    is_asleep = Field(atomic=True)
    padding = Bytes(CACHE_LINE - 2 * WORD)


class Pool(Struct):
    is_taken = Field(atomic=True)
    workers = Field()
    mutex = Bytes(_PTHREAD_OBJECT)
    wakeup = Bytes(_PTHREAD_OBJECT)
    # The job. It cannot end while a claimed task is unfinished, so a thread reads it only after claiming one.
    task = Field(align=CACHE_LINE)
    arguments = Field()
    local = Field()
    local_bytes = Field()
    flushes = Field()
    seats_in_use = Field()
    unfinished = Field(atomic=True, align=CACHE_LINE)
    seats = Bytes(MOST_THREADS * Seat.nbytes, align=CACHE_LINE)


POOL = Pool.forever()
os.register_at_fork(after_in_child=POOL.clear)  # the workers are gone, and are hired again when needed


def parallel_for(k: RuntimeFunction, context: Value, task: Value, arguments: Value, count: Value) -> None:
    pool, settings, local = POOL.seen_by(k), settings_of(k, context), k.load(context + Slot.LOCAL * WORD)
    wanted = k.min(settings.threads, count)
    with (
        k.when((wanted > 1) & (count <= _MOST_TASKS)),
        k.when(k.compare_and_swap(pool.field_address("is_taken"), 0, 1)),
    ):
        with k.when(pool.workers + 1 < wanted):
            k.call(_hire, wanted - 1)
        seats = k.min(wanted, pool.workers + 1)
        pool.fill(task=task, arguments=arguments, local=local, local_bytes=settings.local_bytes)
        pool.fill(flushes=settings.flushes, seats_in_use=seats, unfinished=count)
        _deal(k, count, seats)
        k.call(_work, 0)
        with k.repeat() as leave_if:
            with k.loop(0, tuning.SPINS_PER_YIELD):
                leave_if(pool.unfinished.eq(0))
                _pause(k)
            k.call("sched_yield")
        pool.is_taken = 0
        k.return_(0)
    with k.loop(0, count) as number:
        k.call(task, arguments, number, local)


def start_thread(k: RuntimeFunction, main: Function, argument: Word) -> Value:
    """Emit the start of a detached thread, and tell whether it started."""
    attributes, thread = k.stack(_PTHREAD_OBJECT // WORD), k.stack(1)
    k.call("pthread_attr_init", attributes)
    k.call("pthread_attr_setstacksize", attributes, _STACK_BYTES)
    has_started = k.call("pthread_create", thread, attributes, k.address_of(main), argument, returns=S32).eq(0)
    k.call("pthread_attr_destroy", attributes)
    with k.when(has_started):
        k.call("pthread_detach", k.load(thread))
    return has_started


def _hire(k: RuntimeFunction, workers: Value) -> None:
    """Have this many workers, or as many as the system allows."""
    pool = POOL.seen_by(k)
    with k.when(pool.workers.eq(0)):
        k.call("pthread_mutex_init", pool.mutex, 0)
        k.call("pthread_cond_init", pool.wakeup, 0)
    with k.loop(pool.workers + 1, workers + 1) as number:
        k.return_if(~start_thread(k, _worker, number), 0)
        pool.workers = number


def _deal(k: RuntimeFunction, count: Value, seats: Value) -> None:
    pool, sleepers = POOL.seen_by(k), k.variable(k.word(0))
    with k.loop(0, seats) as number:
        seat = Seat.nth(pool.seats, number)
        seat.share = seats << 2 * _BITS | (count * (number + 1) // seats) << _BITS | count * number // seats
        with k.when(seat.is_asleep.ne(0)):
            seat.is_asleep = 0
            sleepers.set(1)
    with k.when(sleepers.get().ne(0)):
        # A worker that has seen itself asleep holds the mutex until it really waits.
        k.call("pthread_mutex_lock", pool.mutex)
        k.call("pthread_mutex_unlock", pool.mutex)
        k.call("pthread_cond_broadcast", pool.wakeup)


def _work(k: RuntimeFunction, me: Value) -> None:
    """Do tasks until none is left to claim."""
    pool, done = POOL.seen_by(k), k.variable(k.word(0))
    seats = pool.seats_in_use
    with k.loop(0, seats) as step, k.repeat() as leave_if:
        seat = Seat.nth(pool.seats, (me + step) % seats)
        share = seat.share
        first, end = _bounds(share)
        # A late worker may find itself in the next job, which need not have local memory for it.
        leave_if((first >= end) | (me >= share >> 2 * _BITS))
        is_own = step.eq(0)
        with k.when(
            k.compare_and_swap(seat.field_address("share"), share, k.select(is_own, share + 1, share - (1 << _BITS)))
        ):
            k.call(set_flushing, pool.flushes)
            k.call(pool.task, pool.arguments, k.select(is_own, first, end - 1), pool.local + me * pool.local_bytes)
            done.set(done.get() + 1)
    with k.when(done.get().ne(0)):
        k.atomic_rmw("sub", pool.field_address("unfinished"), done.get())


def _worker(k: RuntimeFunction, me: Value) -> None:
    seat = Seat.nth(POOL.seen_by(k).seats, me)
    with k.repeat():
        with k.when(k.call(_spin, seat.address).ne(0)):
            k.call(_work, me)
        with k.otherwise():
            _sleep(k, seat)


def _spin(k: RuntimeFunction, address: Value) -> None:
    """Watch a seat for a short while, and tell whether tasks came."""
    deadline = _now(k) + tuning.SPIN_NANOSECONDS
    with k.repeat() as leave_if:
        with k.loop(0, tuning.SPINS_PER_YIELD):
            k.return_if(_has_tasks(Seat(address)), 1)
            _pause(k)
        k.call("sched_yield")  # the caller may be waiting for this very processor
        leave_if(_now(k) > deadline)


def _sleep(k: RuntimeFunction, seat: Seat) -> None:
    pool = POOL.seen_by(k)
    k.call("pthread_mutex_lock", pool.mutex)
    seat.fill(is_asleep=1)
    with k.repeat() as leave_if:
        leave_if(_has_tasks(seat) | seat.is_asleep.eq(0))
        k.call("pthread_cond_wait", pool.wakeup, pool.mutex)
    seat.is_asleep = 0
    k.call("pthread_mutex_unlock", pool.mutex)


def _bounds(share: Value) -> tuple[Value, Value]:
    return share & _MOST_TASKS, share >> _BITS & _MOST_TASKS


def _has_tasks(seat: Seat) -> Value:
    first, end = _bounds(seat.share)
    return first < end


def _now(k: RuntimeFunction) -> Value:
    clock = k.stack(2)
    k.call("clock_gettime", time.CLOCK_MONOTONIC, clock)
    return k.load(clock) * 1_000_000_000 + k.load(clock + WORD)


def _pause(k: RuntimeFunction) -> None:
    hint = ("@llvm.x86.sse2.pause",) if k.target.is_x86 else ("@llvm.aarch64.hint", "i32 1")
    k.do(k.call_text("void", *hint))
