"""Keeping the BLAS's threads from fighting ours, or each other's callers.

OpenBLAS has one count of threads for the whole process, and its threads spin on one another. So kernels take turns,
first come first served: any number that want no threads of it together, or one that wants them alone. A kernel's size
says which it is, so its bits do not depend on what else is running.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import os

from hlow.backends.cpu.runtime.abi import BlasUse
from hlow.backends.cpu.runtime.context import settings_of
from hlow.backends.cpu.runtime.thread_pool import PTHREAD_OBJECT, count_running
from hlow.ir.dtypes import S32
from hlow.llvm.runtime_functions import RuntimeFunction, addresses_of
from hlow.llvm.structs import Bytes, Field, Struct
from hlow.llvm.values import Value

CONTROLS = {"get_threads": "openblas_get_num_threads", "set_threads": "openblas_set_num_threads"}


class Blas(Struct):
    get_threads = Field()  # functions; 0, if the library is not OpenBLAS
    set_threads = Field()
    mutex = Bytes(PTHREAD_OBJECT)  # for all that follows
    has_changed = Bytes(PTHREAD_OBJECT)
    tickets = Field()
    serving = Field()
    users = Field()
    use = Field()  # theirs
    threads = Field()  # that it has while they run
    own_threads = Field()  # that it had before


BLAS = Blas.singleton()


def use_blas(k: RuntimeFunction, context: Value, use: Value) -> None:
    blas = BLAS.seen_by(k)
    k.call("pthread_mutex_lock", blas.mutex)
    with k.when(use.ne(BlasUse.NONE)):
        ticket = blas.tickets
        blas.tickets = ticket + 1
        with k.repeat() as leave_if:
            may_join = use.eq(BlasUse.SERIAL) & blas.use.eq(BlasUse.SERIAL)
            leave_if(blas.serving.eq(ticket) & (blas.users.eq(0) | may_join))
            k.call("pthread_cond_wait", blas.has_changed, blas.mutex)
        with k.when(blas.users.eq(0)):
            _limit(k, k.choose(use.eq(BlasUse.SERIAL), 1, settings_of(k, context).blas_threads))
            count_running(k, blas.threads - 1)
        blas.fill(serving=ticket + 1, users=blas.users + 1, use=use)
    with k.otherwise():
        blas.users -= 1
        with k.when(blas.users.eq(0)):
            _restore(k)
            count_running(k, 1 - blas.threads)
    k.call("pthread_cond_broadcast", blas.has_changed)
    k.call("pthread_mutex_unlock", blas.mutex)


def _limit(k: RuntimeFunction, most: Value) -> None:
    blas = BLAS.seen_by(k)
    blas.own_threads = 1
    with k.when(blas.get_threads.ne(0) & blas.set_threads.ne(0)):
        blas.own_threads = k.call(blas.get_threads, returns=S32)
    blas.threads = k.min(blas.own_threads, most)
    with k.when(blas.threads < blas.own_threads):
        k.call(blas.set_threads, blas.threads)


def _restore(k: RuntimeFunction) -> None:
    blas = BLAS.seen_by(k)
    with k.when(blas.threads < blas.own_threads):
        k.call(blas.set_threads, blas.own_threads)


def forget_users(k: RuntimeFunction) -> None:
    """In a forked child, which has none of their threads."""
    blas = BLAS.seen_by(k)
    with k.when(blas.users.ne(0)):
        _restore(k)
    blas.fill(tickets=0, serving=0, users=0)
    k.call("pthread_mutex_init", blas.mutex, 0)
    k.call("pthread_cond_init", blas.has_changed, 0)


@functools.cache
def prepare() -> int:
    """Find the library that SciPy links to, and give the address of `use_blas`. Doing so twice does no harm."""
    library = ctypes.CDLL(importlib.import_module("scipy.linalg.cython_blas").__file__)
    for field, name in CONTROLS.items():
        function = getattr(library, f"scipy_{name}", None) or getattr(library, name, 0)  # its wheels add the prefix
        BLAS.fill(**{field: ctypes.cast(function, ctypes.c_void_p).value or 0})
    use, forget = addresses_of(use_blas, forget_users)
    os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(forget))
    return use


ctypes.CDLL(None).pthread_mutex_init(ctypes.c_void_p(BLAS.mutex), None)
ctypes.CDLL(None).pthread_cond_init(ctypes.c_void_p(BLAS.has_changed), None)
