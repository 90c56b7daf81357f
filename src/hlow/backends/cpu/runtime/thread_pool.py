"""A fork-join thread pool with work stealing, on plain pthreads. In XLA: the intra-op thread pool, which is Eigen's.

Each caller opens a job of its own. A job's tasks are partitioned into contiguous ranges, one to a *seat*, so that a
thread meets the same part of an array from one kernel to the next. Seat 0 is the caller's. A thread takes tasks from
the front of its own range, and then steals from the back of others, which a bitmap leads it to.

Workers are numbered from 1, and only the lowest are wanted: no more than the open jobs have seats for, nor than there
are processors beside the running callers. Between jobs a worker spin-waits for a while, and then sleeps.

No call depends on a wake-up: a caller can do all of its tasks itself, and waits only for workers that hold its seats.
"""

from __future__ import annotations

import functools
import operator
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from hlow.backends.cpu import tuning
from hlow.backends.cpu.runtime.abi import Slot
from hlow.backends.cpu.runtime.context import ProgramSettings, set_flushing, settings_of
from hlow.ir.dtypes import S32
from hlow.llvm.runtime_functions import WORD, Function, RuntimeFunction, Word
from hlow.llvm.structs import CACHE_LINE, Bytes, Field, Struct
from hlow.llvm.values import Value

MOST_THREADS = 256
PTHREAD_OBJECT = 128  # bytes: enough for a mutex, a condition or a thread's attributes anywhere
_STACK_BYTES = 8 << 20
_BITS = 64
_BITMAP_WORDS = MOST_THREADS // _BITS
# A task range is one word, [end | first], so that one addition claims a task. A failed claim only empties it further.
_END = 1 << 32
_MOST_TASKS = 1 << 30
# The pool's state is one word too: [count of changes | seats for workers in open jobs | running callers].
_CALLER, _SEAT, _CHANGE = 1, 1 << 20, 1 << 40


class Seat(Struct):
    task_range = Field()
    is_taken = Field(atomic=True)
    padding = Bytes(CACHE_LINE - 2 * WORD)


class Job(Struct):
    """Callers reuse these, and never free one, so a late worker may always look at it."""

    has_tasks = Bytes(_BITMAP_WORDS * WORD)  # a bit for each seat: set last, and cleared when a claim fails
    seat_count = Field(atomic=True)
    most_seats = Field()  # that it has ever had
    task = Field()
    arguments = Field()
    local = Field()
    local_bytes = Field()
    flushes = Field()
    seats = Bytes(MOST_THREADS * Seat.nbytes, align=CACHE_LINE)


class Sleeper(Struct):
    mutex = Bytes(PTHREAD_OBJECT)
    wakeup = Bytes(PTHREAD_OBJECT)


class ThreadPool(Struct):
    state = Field(atomic=True)  # what idle workers spin on
    open_jobs = Field(atomic=True)  # a bit for each of `jobs`
    taken_jobs = Field(atomic=True, align=CACHE_LINE)  # the same; a job stays taken until its join
    processors = Field(atomic=True, align=CACHE_LINE)  # as the latest job has it
    workers = Field(atomic=True)
    is_asleep = Bytes(_BITMAP_WORDS * WORD)  # a bit for each worker
    jobs = Bytes(_BITS * WORD, align=CACHE_LINE)  # addresses
    sleepers = Bytes(MOST_THREADS * WORD)  # addresses


POOL = ThreadPool.singleton()
os.register_at_fork(after_in_child=POOL.clear)  # the workers are gone, and are spawned again when needed


# A caller's side.


def running(k: RuntimeFunction, settings: ProgramSettings) -> AbstractContextManager[None]:
    """Emit a call of a program. Its thread takes a processor from the workers."""
    return _counting(k, settings, 1)


def waiting(k: RuntimeFunction, settings: ProgramSettings) -> AbstractContextManager[None]:
    """Emit a part of a call in which its thread may block. A worker can have its processor meanwhile."""
    return _counting(k, settings, -1)


@contextmanager
def _counting(k: RuntimeFunction, settings: ProgramSettings, change: int) -> Iterator[None]:
    counted = k.choose(settings.is_brief.eq(0), change, 0)
    count_running(k, counted)
    yield
    count_running(k, -counted)


def count_running(k: RuntimeFunction, change: Value) -> None:
    """Emit the start, or the end, of so many threads that are not the pool's."""
    with k.when(change.ne(0)):
        k.call(_change_state, change * _CALLER)


def parallel_for(k: RuntimeFunction, context: Value, task: Value, arguments: Value, count: Value) -> None:
    pool, settings, slot = POOL.seen_by(k), settings_of(k, context), context + Slot.PARALLEL_FOR * WORD
    seats, number, itself = k.min(settings.threads, count), k.variable(k.word(-1)), k.load(slot)
    k.store(slot, k.address_of(_serial_for))  # for the tasks' own calls
    with k.when((seats > 1) & (count <= _MOST_TASKS)):
        number.set(k.call(_take_job))
    with k.when(number.get() < 0):
        k.call(_serial_for, context, task, arguments, count)
    with k.otherwise():
        job, bit = Job(k.load(pool.jobs + number.get() * WORD)), _bit(k, number.get())
        job.fill(task=task, arguments=arguments, local=k.load(context + Slot.LOCAL * WORD))
        job.fill(local_bytes=settings.local_bytes, flushes=settings.flushes)
        _partition(k, job, count, seats)
        with k.when(pool.processors.ne(settings.processors)):
            pool.processors = settings.processors
        k.atomic_rmw("or", pool.field_address("open_jobs"), bit)
        k.call(_change_state, (seats - 1) * _SEAT)
        k.call(_work, job.address, 0, 0)
        k.atomic_rmw("and", pool.field_address("open_jobs"), ~bit)
        k.atomic_rmw("add", pool.field_address("state"), _CHANGE - (seats - 1) * _SEAT)
        _join(k, job, k.load(context + Slot.WHILE_WAITING * WORD))
        k.atomic_rmw("and", pool.field_address("taken_jobs"), ~bit)
    k.store(slot, itself)


def _serial_for(k: RuntimeFunction, context: Value, task: Value, arguments: Value, count: Value) -> None:
    with k.loop(0, count) as number:
        k.call(task, arguments, number, k.load(context + Slot.LOCAL * WORD))


def _take_job(k: RuntimeFunction) -> Value:
    """The number of a job that is now this caller's, or -1."""
    pool = POOL.seen_by(k)
    with k.repeat() as leave_if:
        taken = pool.taken_jobs
        k.return_if(taken.eq(-1), -1)
        number = _lowest(k, ~taken)
        with k.when(k.compare_and_swap(pool.field_address("taken_jobs"), taken, taken | _bit(k, number))):
            place = pool.jobs + number * WORD
            with k.when(k.load(place).eq(0)):
                memory = k.call("calloc", Job.nbytes + CACHE_LINE, 1)
                leave_if(memory.eq(0))  # and it stays taken
                k.store(place, (memory + (CACHE_LINE - 1)) & -CACHE_LINE)
            k.return_(number)
    return k.word(-1)


def _partition(k: RuntimeFunction, job: Job, count: Value, seats: Value) -> None:
    """The fork. The ranges are plain stores, so that their cache misses overlap."""
    with k.loop(0, seats) as number:
        Seat.nth(job.seats, number).task_range = count * (number + 1) // seats * _END + count * number // seats
    job.most_seats = k.max(job.most_seats, seats)
    with k.when(job.seat_count.ne(seats)):
        job.seat_count = seats
    with k.loop(0, seats, _BITS) as first:
        bits = k.choose(seats - first < _BITS, _bit(k, seats) - 1, -1)
        k.store(_word_of(job.has_tasks, first), bits, atomic=True)


def _join(k: RuntimeFunction, job: Job, while_waiting: Value) -> None:
    """A worker takes a seat and then looks for tasks; the caller has seen none left, and then looks at the seats.

    So either the worker sees no task and touches nothing, or the caller waits for it. A late worker may hold any seat
    that the job ever had.
    """
    with k.loop(1, job.most_seats) as number:
        seat = Seat.nth(job.seats, number)
        with k.when(seat.is_taken.ne(0)):
            k.call(_spin_wait, seat.field_address("is_taken"), 1, tuning.JOIN_SPIN_NANOSECONDS)
            with k.repeat() as leave_if:
                leave_if(seat.is_taken.eq(0))
                k.call("usleep", tuning.JOIN_NAP_MICROSECONDS)  # the worker may have been preempted
                with k.when(while_waiting.ne(0)):
                    k.call(while_waiting, job.arguments)


def _work(k: RuntimeFunction, address: Value, me: Value, state: Value) -> None:
    """Do a seat's tasks, and then steal, until none is left. A worker also stops once the pool's state has changed."""
    job, victim = Job(address), k.variable(me)
    task, arguments, local = job.task, job.arguments, job.local + me * job.local_bytes
    with k.repeat() as leave_if:
        number = victim.get()
        is_own, place = number.eq(me), Seat.nth(job.seats, number).field_address("task_range")
        task_range = k.atomic_rmw("add", place, k.choose(is_own, 1, -_END))
        first, end = task_range & (_END - 1), task_range >> 32
        with k.when(first < end):
            k.call(task, arguments, k.select(is_own, first, end - 1), local)
        with k.otherwise():
            k.atomic_rmw("and", _word_of(job.has_tasks, number), ~_bit(k, number))
            victim.set(k.call(_next_set, job.has_tasks, me))
            leave_if(victim.get() < 0)
        with k.when(me.ne(0)):
            leave_if(POOL.seen_by(k).state.ne(state))


# Who is wanted, and waking them.


def _change_state(k: RuntimeFunction, change: Value) -> None:
    k.call(_wake, k.atomic_rmw("add", POOL.seen_by(k).field_address("state"), change + _CHANGE) + change)


def _spare_processors(k: RuntimeFunction, state: Value) -> Value:
    spare: Value = POOL.seen_by(k).processors - k.max(state & (_SEAT - 1), 1)
    return spare


def _wanted_workers(k: RuntimeFunction, state: Value) -> Value:
    return k.min((state & (_CHANGE - 1)) // _SEAT, _spare_processors(k, state))


def _wake(k: RuntimeFunction, state: Value) -> None:
    """Spawn the wanted workers, and wake a few of those that sleep. Each of them wakes more, so it is a tree."""
    pool, wanted = POOL.seen_by(k), _wanted_workers(k, state)
    k.return_if(wanted <= 0, 0)
    with k.repeat() as leave_if:
        workers, place = pool.workers, pool.field_address("workers")
        leave_if(workers >= wanted)
        with k.when(k.compare_and_swap(place, workers, workers + 1)), k.when(~start_thread(k, _worker, workers + 1)):
            k.compare_and_swap(place, workers + 1, workers)  # the system allows no more for now
            k.return_(0)
    with k.loop(0, tuning.WAKE_FAN_OUT):
        number = k.call(_next_set, pool.is_asleep, 0)
        k.return_if((number < 0) | (number > wanted), 0)
        bit = _bit(k, number)
        with k.when((k.atomic_rmw("and", _word_of(pool.is_asleep, number), ~bit) & bit).ne(0)):
            sleeper = Sleeper(k.load(pool.sleepers + number * WORD))
            # A worker that has seen its bit set holds the mutex until it really waits.
            k.call("pthread_mutex_lock", sleeper.mutex)
            k.call("pthread_mutex_unlock", sleeper.mutex)
            k.call("pthread_cond_signal", sleeper.wakeup)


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


# A worker's side.


def _worker(k: RuntimeFunction, me: Value) -> None:
    pool, sleeper = POOL.seen_by(k), Sleeper(k.stack(Sleeper.nbytes // WORD))
    k.call("pthread_mutex_init", sleeper.mutex, 0)
    k.call("pthread_cond_init", sleeper.wakeup, 0)
    k.store(pool.sleepers + me * WORD, sleeper.address)
    deadline = k.variable(k.word(0))
    with k.repeat():
        state = pool.state
        with k.when(me <= _wanted_workers(k, state)):
            k.call(_wake, state)
            _visit_jobs(k, me, state)
            deadline.set(k.call(now) + tuning.SPIN_NANOSECONDS)
        # Others' jobs do not put the deadline off, and a worker with no processor of its own does not spin at all.
        patience = k.choose(me <= _spare_processors(k, state), deadline.get() - k.call(now), 0)
        with k.when(k.call(_spin_wait, pool.field_address("state"), state, patience).eq(0)):
            _sleep(k, sleeper, me, state)
            deadline.set(k.call(now) + tuning.SPIN_NANOSECONDS)


def _visit_jobs(k: RuntimeFunction, me: Value, state: Value) -> None:
    """Workers start at different jobs, which shares them out among the callers."""
    pool = POOL.seen_by(k)
    open_jobs = pool.open_jobs
    span = _BITS - k.intrinsic("ctlz", open_jobs, flags=["i1 false"])
    with k.loop(0, span) as step:
        number = (me + step) % span
        with k.when((open_jobs & _bit(k, number)).ne(0) & pool.state.eq(state)):
            k.call(_help, k.load(pool.jobs + number * WORD), me, state)


def _help(k: RuntimeFunction, address: Value, me: Value, state: Value) -> None:
    """Work from a free seat, if the job has one: this worker's usual seat, unless there are several jobs."""
    job = Job(address)
    seats = job.seat_count
    with k.loop(0, seats - 1) as step:
        number = 1 + (me - 1 + step) % (seats - 1)
        seat = Seat.nth(job.seats, number)
        k.return_if(k.call(_next_set, job.has_tasks, 0) < 0, 0)
        with k.when(k.compare_and_swap(seat.field_address("is_taken"), 0, 1)):
            # Only now can the job not end: see `_join`. It may be a later one, with fewer seats.
            with k.when(k.call(_next_set, job.has_tasks, 0) >= 0), k.when(number < job.seat_count):
                k.call(set_flushing, job.flushes)
                k.call(_work, address, number, state)
            seat.is_taken = 0
            k.return_(0)


def _sleep(k: RuntimeFunction, sleeper: Sleeper, me: Value, state: Value) -> None:
    """The worker sets its bit and then reads the state; a caller changes the state and then reads the bits.

    So either the worker sees the change, or the caller sees the worker.
    """
    pool = POOL.seen_by(k)
    word, bit = _word_of(pool.is_asleep, me), _bit(k, me)
    k.call("pthread_mutex_lock", sleeper.mutex)
    k.atomic_rmw("or", word, bit)
    latest = pool.state
    with k.when(latest.eq(state) | (me > _wanted_workers(k, latest))), k.repeat() as leave_if:
        leave_if((k.load(word, atomic=True) & bit).eq(0))
        k.call("pthread_cond_wait", sleeper.wakeup, sleeper.mutex)
    k.atomic_rmw("and", word, ~bit)
    k.call("pthread_mutex_unlock", sleeper.mutex)


def _spin_wait(k: RuntimeFunction, address: Value, old: Value, nanoseconds: Value) -> None:
    """Spin-wait for a word to change, and tell whether it did in time."""
    k.return_if(nanoseconds <= 0, 0)
    deadline = k.call(now) + nanoseconds
    with k.repeat() as leave_if:
        with k.loop(0, tuning.SPINS_PER_YIELD):
            k.return_if(k.load(address, atomic=True).ne(old), 1)
            pause(k)
        k.call("sched_yield")  # the other thread may be waiting for this very processor
        leave_if(k.call(now) > deadline)


def now(k: RuntimeFunction) -> Value:
    """In nanoseconds."""
    clock = k.stack(2)
    k.call("clock_gettime", time.CLOCK_MONOTONIC, clock)
    return k.load(clock) * 1_000_000_000 + k.load(clock + WORD)


def pause(k: RuntimeFunction) -> None:
    hint = ("@llvm.x86.sse2.pause",) if k.target.is_x86 else ("@llvm.aarch64.hint", "i32 1")
    k.do(k.call_text("void", *hint))


# Bitmaps.


def _next_set(k: RuntimeFunction, bitmap: Value, start: Value) -> Value:
    """The first bit that is set, going round from `start`; or -1."""
    words = [k.load(bitmap + i * WORD, atomic=True) for i in range(_BITMAP_WORDS)]
    k.return_if(functools.reduce(operator.or_, words).eq(0), -1)  # the usual answer, on a join's critical path
    with k.loop(0, MOST_THREADS + _BITS, _BITS) as step:
        first = (start + step) & (MOST_THREADS - _BITS)
        bits = k.load(_word_of(bitmap, first), atomic=True) & k.choose(step.eq(0), -_bit(k, start), -1)
        k.return_if(bits.ne(0), first + _lowest(k, bits))
    return k.word(-1)


def _word_of(bitmap: Value, number: Value) -> Value:
    return bitmap + (number >> 6) * WORD


def _bit(k: RuntimeFunction, number: Value) -> Value:
    return k.word(1) << (number & (_BITS - 1))


def _lowest(k: RuntimeFunction, bits: Value) -> Value:
    return k.intrinsic("cttz", bits, flags=["i1 false"])
