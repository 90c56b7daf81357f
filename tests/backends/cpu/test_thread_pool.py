"""Who does a job's tasks. A task may wait at a gate, so that a test sees the pool with every thread at rest."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from support.programs_by_hand import builtin_for
from support.waiting import wait_until

from hlow.backends.cpu.runtime.abi import Slot
from hlow.backends.cpu.runtime.thread_pool import POOL
from hlow.ir import DType, Shape
from hlow.llvm.runtime_functions import WORD
from hlow.llvm.structs import Bytes, Field, Struct

WIDE = 256  # threads, which is no fewer than the processors that the pool would count


class Gate(Struct):
    count = Field()
    tickets = Field(atomic=True)  # for so many tasks to pass
    arrived = Field(atomic=True)
    inside = Field(atomic=True)
    runs = Bytes(2048 * WORD)


def share_out(k, context, task, arguments, count):
    k.call(k.load(context + Slot.PARALLEL_FOR * WORD), context, k.address_of(task), arguments, count)


def pass_gate(k, address, number, local):
    gate = Gate(address)
    k.atomic_rmw("add", gate.field_address("inside"), 1)
    place = k.atomic_rmw("add", gate.field_address("arrived"), 1)
    with k.repeat() as leave_if:
        leave_if(place < gate.tickets)
        k.call("usleep", 5000)
    k.atomic_rmw("add", gate.runs + number * WORD, 1)
    k.atomic_rmw("sub", gate.field_address("inside"), 1)


def run_gated(k, context, inputs, outputs, scratch):
    gate = Gate(k.load(k.load(inputs)))
    share_out(k, context, pass_gate, gate.address, gate.count)


@functools.cache
def gated(threads):
    return builtin_for(run_gated, [Shape(DType.S64)], [], threads=threads)


def has_run_each_once(gate):
    return (ctypes.c_int64 * 2048).from_address(gate.runs)[:] == [1] * gate.count + [0] * (2048 - gate.count)


@contextmanager
def held(threads, count):
    """A call on another thread, whose tasks wait at the gate until the block ends."""
    gate = Gate.new(count=count)
    with ThreadPoolExecutor(1) as caller:
        call = caller.submit(gated(threads), np.array(gate.address))
        try:
            wait_until(lambda: gate.inside)
            yield gate
        finally:
            gate.tickets = count
        call.result()
    assert has_run_each_once(gate)


@pytest.mark.parametrize("threads", [5, 70, WIDE])
def test_a_job_gets_every_thread_even_if_they_sleep(threads):
    for _ in range(2):
        with held(threads, 2 * threads + 1) as gate:
            wait_until(lambda: gate.inside == threads)
        wait_until(lambda: int.from_bytes(ctypes.string_at(POOL.is_asleep, 32)).bit_count() == POOL.workers)


def test_a_second_caller_gets_workers_too():
    with held(WIDE, 3) as first, held(WIDE, 4) as second:
        wait_until(lambda: (first.inside, second.inside) == (3, 4))


def test_a_worker_gives_its_processor_to_a_caller_and_takes_it_back():
    with held(WIDE, 2000) as gate:
        wait_until(lambda: gate.inside == WIDE)
        with held(WIDE, 1):
            gate.tickets = WIDE  # each thread finishes its task, and all but one take another
            wait_until(lambda: gate.arrived >= 2 * WIDE - 1 and any(ctypes.string_at(POOL.is_asleep, 32)))
            assert gate.arrived == 2 * WIDE - 1
        wait_until(lambda: gate.arrived == 2 * WIDE)


def test_a_long_task_holds_up_none_of_its_neighbours():
    def first_waits_for_the_rest(k, address, number, local):
        gate = Gate(address)
        with k.when(number.eq(0)), k.repeat() as leave_if:
            leave_if(gate.arrived.eq(gate.count - 1))
            k.call("usleep", 1000)
        k.call(pass_gate, address, number, local)

    def run(k, context, inputs, outputs, scratch):
        share_out(k, context, first_waits_for_the_rest, k.load(k.load(inputs)), 100)

    gate = Gate.new(count=100, tickets=100)
    builtin_for(run, [Shape(DType.S64)], [], threads=3)(np.array(gate.address))
    assert has_run_each_once(gate)


@pytest.mark.parametrize("threads", [1, 4])
def test_a_nested_call_runs_inline_with_the_memory_that_it_is_given(threads):
    def inner(k, outer, number, local):
        is_inline = k.call("pthread_self").eq(k.load(outer)) & local.eq(k.load(outer + WORD))
        k.atomic_rmw("add", k.load(outer + 2 * WORD), is_inline)

    def outer(k, shared, number, local):
        context, own = k.stack(len(Slot)), k.stack(3)
        k.call("memcpy", context, k.load(shared), len(Slot) * WORD)
        k.store(context + Slot.LOCAL * WORD, local + 64)
        for i, word in enumerate([k.call("pthread_self"), local + 64, k.load(shared + WORD)]):
            k.store(own + i * WORD, word)
        k.call("usleep", 200)
        share_out(k, context, inner, own, 10)

    def run(k, context, inputs, outputs, scratch):
        shared = k.stack(2)
        k.store(shared, context)
        k.store(shared + WORD, k.load(outputs))
        k.store(k.load(outputs), 0)
        share_out(k, context, outer, shared, 20)

    assert builtin_for(run, [], [Shape(DType.S64)], local_bytes=128, threads=threads)()[0] == 200


def test_more_callers_than_there_are_jobs_all_finish():
    gates = [Gate.new(count=5) for _ in range(70)]
    with ThreadPoolExecutor(len(gates)) as callers:
        calls = callers.map(gated(3), [np.array(gate.address) for gate in gates])
        try:
            wait_until(lambda: all(gate.inside for gate in gates))
        finally:
            for gate in gates:
                gate.tickets = gate.count
        list(calls)
    assert all(map(has_run_each_once, gates))
    assert POOL.open_jobs == POOL.taken_jobs == 0
