"""Asynchronous dispatch: one in-order queue for the process, with one native thread. In XLA: AsyncWorkRunner.

Each job gets a ticket, counting from 1, and storage notes the tickets of the last jobs to write it and to use it.
PJRT's event for a ticket is just a number. The invariants:

- A job cannot fail, and always ends. Its memory is allocated before it is submitted, and it has no loop of unknown
  length, and no host call but collectives that every device comes to. So an error always comes from the call itself,
  and an event never holds one.
- A job never needs the GIL or a lock of jaxlib's. So it is safe to wait for one with those held.
- A job holds a reference to all that it uses, and drops them before `finished` reaches its ticket. So once a donor's
  last user has finished, its count of references means what it would with no queue.
- Jobs finish in order, so one need not wait for its arguments. Any other reader waits for their tickets: hlow's own
  here, and jaxlib, which views memory, through the buffer's event.
- `submit` never waits, and may refuse; the caller then does the work itself. It refuses when the jobs behind the first
  would weigh more than `ROOM`, and while another thread's jobs are queued, so that threads still run side by side.
- The queue is empty and paused while the process forks, and from when it starts to exit.
- The mutex guards every field, and is never held across a job or a callback. Tickets may be read without it.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hlow.backends.cpu.runtime.thread_pool import PTHREAD_OBJECT, start_thread
from hlow.ir.dtypes import U8
from hlow.jax.pjrt.errors import Args
from hlow.llvm.runtime_functions import RuntimeFunction, address_of
from hlow.llvm.structs import Bytes, Field, Struct
from hlow.llvm.values import Value

ROOM = 1024
READY = 1  # the event for ticket 0; each later ticket's follows on


class Job(Struct):
    """It is in memory from malloc, which the queue frees."""

    function = Field()  # is given the job
    weight = Field()
    ticket = Field()
    next = Field()
    waiters = Field()


class Waiter(Struct):
    callback = Field()
    argument = Field()
    next = Field()


class OnReadyArgs(Args):
    callback = Field()
    argument = Field()


class WorkQueue(Struct):
    submitted = Field(atomic=True)  # the last ticket given
    finished = Field(atomic=True)
    retired = Field()  # the last whose waiters have been called too
    first = Field()  # a job stays on the list until it has finished
    last = Field()
    weight = Field()
    owner = Field()  # the thread that submitted those jobs
    pauses = Field()
    has_thread = Field()
    mutex = Bytes(PTHREAD_OBJECT)
    changed = Bytes(PTHREAD_OBJECT)


QUEUE = WorkQueue.singleton()


@functools.cache
def open_queue() -> None:
    """Call this before any of the other functions runs."""
    _reset()
    change = ctypes.CFUNCTYPE(None, ctypes.c_int64)(address_of(pause))
    stop, resume = functools.partial(change, 1), functools.partial(change, -1)
    os.register_at_fork(before=stop, after_in_parent=resume, after_in_child=_reset)
    atexit.register(stop)


def _reset() -> None:
    libc = ctypes.PyDLL(None)
    libc.pthread_mutex_init(ctypes.c_void_p(QUEUE.mutex), None)
    libc.pthread_cond_init(ctypes.c_void_p(QUEUE.changed), None)
    QUEUE.fill(pauses=0, has_thread=0)


def is_busy(k: RuntimeFunction) -> Value:
    queue = QUEUE.seen_by(k)
    return k.word(queue.submitted).ne(queue.finished)


def is_pending(k: RuntimeFunction, ticket: Value) -> Value:
    return k.word(QUEUE.seen_by(k).finished) < ticket


def submit(k: RuntimeFunction, address: Value) -> Value:
    """The job's ticket; or 0, and then it is still the caller's."""
    queue, job, ticket = QUEUE.seen_by(k), Job(address), k.variable(k.word(0))
    with _locked(k):
        with k.when(queue.has_thread.eq(0) & queue.pauses.eq(0)):
            queue.has_thread = start_thread(k, _work, 0)
        is_empty, me = queue.first.eq(0), k.call("pthread_self")
        fits = is_empty | (queue.owner.eq(me) & (queue.weight + job.weight <= ROOM))
        with k.when(fits & queue.has_thread.ne(0) & queue.pauses.eq(0)):
            ticket.set(queue.submitted + 1)
            job.fill(ticket=ticket.get(), weight=k.choose(is_empty, 0, job.weight), next=0, waiters=0)
            k.store(k.choose(is_empty, queue.field_address("first"), Job(queue.last).field_address("next")), address)
            queue.fill(last=address, weight=queue.weight + job.weight, owner=me, submitted=ticket.get())
    k.call("pthread_cond_broadcast", queue.changed)
    return ticket.get()


def wait_for_room(k: RuntimeFunction, weight: Value) -> None:
    """Wait until this thread's own jobs are no reason to refuse one of this weight."""
    queue, me = QUEUE.seen_by(k), k.call("pthread_self")
    with _locked(k):
        _wait_until(k, lambda: queue.first.eq(0) | queue.owner.ne(me) | (queue.weight + weight <= ROOM))


def wait_for(k: RuntimeFunction, ticket: Value) -> None:
    with k.when(is_pending(k, ticket)), _locked(k):
        _wait_until(k, lambda: ~is_pending(k, ticket))


def pause(k: RuntimeFunction, step: Value) -> None:
    """Add to the reasons for refusing jobs, or take one away. While there are any, this waits for those queued."""
    queue = QUEUE.seen_by(k)
    with _locked(k):
        queue.pauses += step
        _wait_until(k, lambda: queue.pauses.eq(0) | queue.retired.eq(queue.submitted))


def _work(k: RuntimeFunction, unused: Value) -> None:
    queue, waiters = QUEUE.seen_by(k), k.variable(k.word(0))
    with k.repeat():
        with _locked(k):
            _wait_until(k, lambda: queue.first.ne(0))
            job = Job(queue.first)
        k.call(job.function, job.address)
        with _locked(k):
            queue.fill(first=job.next, weight=queue.weight - job.weight, finished=job.ticket)
        k.call("pthread_cond_broadcast", queue.changed)
        waiters.set(job.waiters)
        with k.repeat() as leave_if:
            waiter = Waiter(waiters.get())
            leave_if(waiter.address.eq(0))
            k.call(waiter.callback, 0, waiter.argument)
            waiters.set(waiter.next)
            k.call("free", waiter.address)
        with _locked(k):
            queue.retired = job.ticket
        k.call("pthread_cond_broadcast", queue.changed)
        k.call("free", job.address)


@contextmanager
def _locked(k: RuntimeFunction) -> Iterator[None]:
    mutex = QUEUE.seen_by(k).mutex
    k.call("pthread_mutex_lock", mutex)
    yield
    k.call("pthread_mutex_unlock", mutex)


def _wait_until(k: RuntimeFunction, condition: Callable[[], Value]) -> None:
    queue = QUEUE.seen_by(k)
    with k.repeat() as leave_if:
        leave_if(condition())
        k.call("pthread_cond_wait", queue.changed, queue.mutex)


# The API's functions on events.


def is_ready(k: RuntimeFunction, arguments: Value) -> None:
    k.store(arguments + Args.nbytes, ~is_pending(k, Args(arguments).handle - READY), U8)


def await_event(k: RuntimeFunction, arguments: Value) -> None:
    k.call(wait_for, Args(arguments).handle - READY)


def on_ready(k: RuntimeFunction, arguments: Value) -> None:
    call = OnReadyArgs(arguments)
    ticket = call.handle - READY
    with k.when(is_pending(k, ticket)):
        k.return_if(k.call(_add_waiter, ticket, call.callback, call.argument).ne(0), 0)
        k.call(wait_for, ticket)  # it has just finished, or there is no memory for a waiter
    k.call(call.callback, 0, call.argument)


def _add_waiter(k: RuntimeFunction, ticket: Value, callback: Value, argument: Value) -> Value:
    queue, added = QUEUE.seen_by(k), k.variable(k.word(0))
    with _locked(k), k.when(is_pending(k, ticket)):
        found = k.variable(queue.first)
        with k.loop(queue.finished + 1, ticket):
            found.set(Job(found.get()).next)
        job, waiter = Job(found.get()), Waiter(k.call("malloc", Waiter.nbytes))
        with k.when(waiter.address.ne(0)):
            waiter.fill(callback=callback, argument=argument, next=job.waiters)
            job.waiters = waiter.address
            added.set(1)
    return added.get()
