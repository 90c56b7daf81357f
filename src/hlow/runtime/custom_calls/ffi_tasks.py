"""The thread pool and the futures that typed handlers use. In XLA: Eigen's thread pool, and AsyncValue.

The kernels' pool is fork-join. These tasks may outlive whoever schedules them, and wait for each other, so they have
a queue and workers of their own, which start as they are needed.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from hlow.backends.cpu.runtime.thread_pool import PTHREAD_OBJECT, start_thread
from hlow.llvm.runtime_functions import WORD, RuntimeFunction
from hlow.llvm.structs import Bytes, Field, Struct
from hlow.llvm.values import Value
from hlow.system.resources import usable_threads


class Task(Struct):
    next = Field()
    function = Field()
    data = Field()


class Future(Struct):
    is_ready = Field()
    error = Field()


class TaskQueue(Struct):
    mutex = Bytes(PTHREAD_OBJECT)  # for all of this, and for every Future
    has_task = Bytes(PTHREAD_OBJECT)
    has_result = Bytes(PTHREAD_OBJECT)
    first = Field()
    last = Field()
    unfinished = Field()
    workers = Field()
    most_workers = Field()


_QUEUE = TaskQueue.singleton()


def _reset() -> None:
    libc = ctypes.CDLL(None)
    _QUEUE.clear()
    _QUEUE.fill(most_workers=usable_threads())
    libc.pthread_mutex_init(ctypes.c_void_p(_QUEUE.mutex), None)
    for condition in _QUEUE.has_task, _QUEUE.has_result:
        libc.pthread_cond_init(ctypes.c_void_p(condition), None)


_reset()
os.register_at_fork(after_in_child=_reset)


def argument(arguments: Value, number: int) -> Value:
    """The address of a word in one of the FFI's structs of arguments, after its size and its extensions."""
    return arguments + (2 + number) * WORD


@contextmanager
def _locked(k: RuntimeFunction) -> Iterator[TaskQueue]:
    queue = _QUEUE.seen_by(k)
    k.call("pthread_mutex_lock", queue.mutex)
    yield queue
    k.call("pthread_mutex_unlock", queue.mutex)


def count_threads(k: RuntimeFunction, arguments: Value) -> None:
    k.store(k.load(argument(arguments, 1)), _QUEUE.seen_by(k).most_workers)


def schedule(k: RuntimeFunction, arguments: Value) -> None:
    function, data = (k.load(argument(arguments, i)) for i in (1, 2))
    is_queued = k.variable(k.word(0))
    with _locked(k) as queue:
        needs_worker = (queue.unfinished >= queue.workers) & (queue.workers < queue.most_workers)
        with k.when(needs_worker), k.when(start_thread(k, _worker, 0)):
            queue.workers += 1
        with k.when(queue.workers.ne(0)):
            task = Task(k.call("malloc", Task.nbytes))
            task.fill(next=0, function=function, data=data)
            end = k.select(queue.first.eq(0), queue.field_address("first"), Task(queue.last).field_address("next"))
            k.store(end, task.address)
            queue.fill(last=task.address, unfinished=queue.unfinished + 1)
            k.call("pthread_cond_signal", queue.has_task)
            is_queued.set(1)
    with k.when(is_queued.get().eq(0)):  # the system allows no thread
        k.call(function, data)


def _worker(k: RuntimeFunction, unused: Value) -> None:
    with _locked(k) as queue, k.repeat():
        task = Task(queue.first)
        with k.when(task.address.eq(0)):
            k.call("pthread_cond_wait", queue.has_task, queue.mutex)
        with k.otherwise():
            queue.first = task.next
            k.call("pthread_mutex_unlock", queue.mutex)
            k.call(task.function, task.data)
            k.call("free", task.address)
            k.call("pthread_mutex_lock", queue.mutex)
            queue.unfinished -= 1


def create_future(k: RuntimeFunction, arguments: Value) -> None:
    k.store(argument(arguments, 0), k.call("calloc", Future.nbytes, 1))


def set_available(k: RuntimeFunction, arguments: Value) -> None:
    with _locked(k) as queue:
        Future(k.load(argument(arguments, 0))).fill(is_ready=1)
        k.call("pthread_cond_broadcast", queue.has_result)


def set_error(k: RuntimeFunction, arguments: Value) -> None:
    Future(k.load(argument(arguments, 0))).fill(error=k.load(argument(arguments, 1)))
    k.call(set_available, arguments)


def wait_for(k: RuntimeFunction, address: Value) -> Value:
    """A future's error, or 0. This frees the future."""
    future = Future(address)
    with _locked(k) as queue, k.repeat() as leave_if:
        leave_if(future.is_ready.ne(0))
        k.call("pthread_cond_wait", queue.has_result, queue.mutex)
    error = future.error
    k.call("free", address)
    return k.word(error)
