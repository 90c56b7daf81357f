"""A fork-join thread pool with work stealing, on plain pthreads. In XLA: the intra-op thread pool, which is Eigen's.

A job's tasks are partitioned into contiguous ranges, one to a worker slot, so that a thread meets the same part of an
array from one kernel to the next. Slot 0 is the caller's. A thread takes tasks from the front of its own range and then
steals from the back of the others', so the caller never waits for a worker that is still asleep. Between jobs a worker
spin-waits for a while, and then sleeps on a condition variable.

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
PTHREAD_OBJECT = 128  # bytes: enough for a mutex, a condition or a thread's attributes anywhere
# A task range is one word, so that one instruction claims a task: [slots in the job | end | first].
_BITS = 27
_MOST_TASKS = (1 << _BITS) - 1


class WorkerSlot(Struct):
    task_range = Field(atomic=True)
    is_asleep = Field(atomic=True)
    padding = Bytes(CACHE_LINE - 2 * WORD)


class ThreadPool(Struct):
    is_taken = Field(atomic=True)
    workers = Field()
    mutex = Bytes(PTHREAD_OBJECT)
    wakeup = Bytes(PTHREAD_OBJECT)
    # The job. It cannot end while a claimed task is unfinished, so a thread reads it only after claiming one.
    task = Field(align=CACHE_LINE)
    arguments = Field()
    local = Field()
    local_bytes = Field()
    flushes = Field()
    slots_in_use = Field()
    unfinished = Field(atomic=True, align=CACHE_LINE)
    slots = Bytes(MOST_THREADS * WorkerSlot.nbytes, align=CACHE_LINE)


POOL = ThreadPool.forever()
os.register_at_fork(after_in_child=POOL.clear)  # the workers are gone, and are spawned again when needed


def parallel_for(k: RuntimeFunction, context: Value, task: Value, arguments: Value, count: Value) -> None:
    pool, settings, local = POOL.seen_by(k), settings_of(k, context), k.load(context + Slot.LOCAL * WORD)
    wanted = k.min(settings.threads, count)
    is_parallel = (wanted > 1) & (count <= _MOST_TASKS)
    with k.when(is_parallel), k.when(k.compare_and_swap(pool.field_address("is_taken"), 0, 1)):
        with k.when(pool.workers + 1 < wanted):
            k.call(_spawn, wanted - 1)
        slots = k.min(wanted, pool.workers + 1)
        pool.fill(task=task, arguments=arguments, local=local, local_bytes=settings.local_bytes)
        pool.fill(flushes=settings.flushes, slots_in_use=slots, unfinished=count)
        _partition(k, count, slots)
        k.call(_work, 0)
        with k.repeat() as leave_if:  # the join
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
    attributes, thread = k.stack(PTHREAD_OBJECT // WORD), k.stack(1)
    k.call("pthread_attr_init", attributes)
    k.call("pthread_attr_setstacksize", attributes, _STACK_BYTES)
    has_started = k.call("pthread_create", thread, attributes, k.address_of(main), argument, returns=S32).eq(0)
    k.call("pthread_attr_destroy", attributes)
    with k.when(has_started):
        k.call("pthread_detach", k.load(thread))
    return has_started


def _spawn(k: RuntimeFunction, workers: Value) -> None:
    """Have this many workers, or as many as the system allows."""
    pool = POOL.seen_by(k)
    with k.when(pool.workers.eq(0)):
        k.call("pthread_mutex_init", pool.mutex, 0)
        k.call("pthread_cond_init", pool.wakeup, 0)
    with k.loop(pool.workers + 1, workers + 1) as number:
        k.return_if(~start_thread(k, _worker, number), 0)
        pool.workers = number


def _partition(k: RuntimeFunction, count: Value, slots: Value) -> None:
    """The fork: give each slot its range, and wake the workers that sleep."""
    pool, sleepers = POOL.seen_by(k), k.variable(k.word(0))
    with k.loop(0, slots) as number:
        slot = WorkerSlot.nth(pool.slots, number)
        first, end = count * number // slots, count * (number + 1) // slots
        slot.task_range = (slots << 2 * _BITS) | (end << _BITS) | first
        with k.when(slot.is_asleep.ne(0)):
            slot.is_asleep = 0
            sleepers.set(1)
    with k.when(sleepers.get().ne(0)):
        # A worker that has seen itself asleep holds the mutex until it really waits.
        k.call("pthread_mutex_lock", pool.mutex)
        k.call("pthread_mutex_unlock", pool.mutex)
        k.call("pthread_cond_broadcast", pool.wakeup)


def _work(k: RuntimeFunction, me: Value) -> None:
    """Do this slot's tasks, and then steal, until none is left to claim."""
    pool, done = POOL.seen_by(k), k.variable(k.word(0))
    slots = pool.slots_in_use
    with k.loop(0, slots) as step, k.repeat() as leave_if:
        slot = WorkerSlot.nth(pool.slots, (me + step) % slots)
        task_range = slot.task_range
        first, end = _bounds(task_range)
        # A late worker may find itself in the next job, which need not have local memory for it.
        leave_if((first >= end) | (me >= (task_range >> 2 * _BITS)))
        is_own = step.eq(0)
        remaining = k.select(is_own, task_range + 1, task_range - (1 << _BITS))  # without its first task, or its last
        with k.when(k.compare_and_swap(slot.field_address("task_range"), task_range, remaining)):
            k.call(set_flushing, pool.flushes)
            k.call(pool.task, pool.arguments, k.select(is_own, first, end - 1), pool.local + me * pool.local_bytes)
            done.set(done.get() + 1)
    with k.when(done.get().ne(0)):
        k.atomic_rmw("sub", pool.field_address("unfinished"), done.get())


def _worker(k: RuntimeFunction, me: Value) -> None:
    slot = WorkerSlot.nth(POOL.seen_by(k).slots, me)
    with k.repeat():
        with k.when(k.call(_spin_wait, slot.address).ne(0)):
            k.call(_work, me)
        with k.otherwise():
            _sleep(k, slot)


def _spin_wait(k: RuntimeFunction, address: Value) -> None:
    """Spin-wait on a slot for a short while, and tell whether tasks came."""
    deadline = _now(k) + tuning.SPIN_NANOSECONDS
    with k.repeat() as leave_if:
        with k.loop(0, tuning.SPINS_PER_YIELD):
            k.return_if(_has_tasks(WorkerSlot(address)), 1)
            _pause(k)
        k.call("sched_yield")  # the caller may be waiting for this very processor
        leave_if(_now(k) > deadline)


def _sleep(k: RuntimeFunction, slot: WorkerSlot) -> None:
    pool = POOL.seen_by(k)
    k.call("pthread_mutex_lock", pool.mutex)
    slot.fill(is_asleep=1)
    with k.repeat() as leave_if:
        leave_if(_has_tasks(slot) | slot.is_asleep.eq(0))
        k.call("pthread_cond_wait", pool.wakeup, pool.mutex)
    slot.is_asleep = 0
    k.call("pthread_mutex_unlock", pool.mutex)


def _bounds(task_range: Value) -> tuple[Value, Value]:
    return task_range & _MOST_TASKS, (task_range >> _BITS) & _MOST_TASKS


def _has_tasks(slot: WorkerSlot) -> Value:
    first, end = _bounds(slot.task_range)
    return first < end


def _now(k: RuntimeFunction) -> Value:
    clock = k.stack(2)
    k.call("clock_gettime", time.CLOCK_MONOTONIC, clock)
    return k.load(clock) * 1_000_000_000 + k.load(clock + WORD)


def _pause(k: RuntimeFunction) -> None:
    hint = ("@llvm.x86.sse2.pause",) if k.target.is_x86 else ("@llvm.aarch64.hint", "i32 1")
    k.do(k.call_text("void", *hint))
