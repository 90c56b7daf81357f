"""Asynchronous dispatch."""

import ctypes
import gc
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import run_script

import hlow
from hlow.backends.cpu import tuning

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from support.gates import Gated, native_of, on_hlow  # noqa: E402

from hlow.jax.pjrt.work_queue import QUEUE, ROOM  # noqa: E402

DOUBLED = [0, 2, 4, 6]


@pytest.fixture
def gated():
    gate = Gated(lambda x: x * 2)
    yield gate
    gate.open()


def test_only_long_programs_that_surely_end_and_never_call_out_are_queued():
    def queueing(function):
        native = native_of(hlow.jit(function).lower(jax.ShapeDtypeStruct((512, 512), "float32")).compile())
        return "long" if native.is_long else "if it must wait" if native.may_be_queued else "never"

    assert queueing(lambda x: x @ x) == queueing(lambda x: lax.fori_loop(0, 9, lambda i, x: x @ x, x)) == "long"
    assert queueing(lambda x: x + 1) == "if it must wait"
    assert queueing(lambda x: lax.fori_loop(0, 10**6, lambda i, x: x @ x, x)) == "never"
    assert queueing(lambda x: lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x @ x, x)) == "never"
    assert queueing(lambda x: jax.debug.callback(len, x @ x)) == "never"

    def halving_sum(a, b):
        return lax.while_loop(lambda total: total > 9, lambda total: total / 2, a + b)

    assert queueing(lambda x: lax.reduce(x @ x, 0.0, halving_sum, [0])) == "never"


def test_a_call_returns_at_once_and_what_needs_it_is_queued_behind(gated):
    x, increment = on_hlow(range(4)), hlow.jit(lambda x: x + 1)
    y = gated.call(x)
    z = increment(y)
    assert not y.is_ready() and not z.is_ready()
    assert x.is_ready() and increment(x).tolist() == [1, 2, 3, 4]
    gated.open()
    assert z.block_until_ready().is_ready() and y.is_ready() and z.tolist() == [1, 3, 5, 7]


def test_arguments_and_the_program_may_be_overwritten_deleted_or_dropped(gated):
    host, x, scale = np.arange(4, dtype=np.float32), on_hlow(range(4)), hlow.jit(lambda x, y: x * y)
    first = gated.call(host)
    second = scale(first, x)
    host[:] = 9
    x.delete()
    first.delete()
    del scale
    jax.clear_caches()
    gc.collect()
    litter = [on_hlow([7] * 4) for _ in range(20)]
    assert not second.is_ready()
    gated.open()
    assert second.tolist() == [0, 2, 8, 18] and all(each.tolist() == [7] * 4 for each in litter)


def test_a_call_on_another_librarys_memory_is_done_before_it_returns():
    host = np.arange(4, dtype=np.float32)
    y = Gated(lambda x: x * 2, milliseconds=100).call(jnp.from_dlpack(host, device=jax.devices("hlow")[0]))
    host[:] = 9
    assert y.tolist() == DOUBLED


READERS = {
    "view": np.asarray,
    "memoryview": lambda y: np.frombuffer(bytes(memoryview(y)), np.float32),
    "DLPack": np.from_dlpack,
    "pointer": lambda y: np.frombuffer(ctypes.string_at(y.unsafe_buffer_pointer(), y.nbytes), np.float32),
    "to host memory": lambda y: jax.device_put(y, y.sharding.with_memory_kind("pinned_host")),
    "started copy": lambda y: y.copy_to_host_async() or jax.device_get(y),
    "copy": lambda y: jax.device_put(y, may_alias=False),
    "to XLA": lambda y: jax.device_put(y, jax.devices("cpu")[0]),
    "to the interpreter": hlow.jit(lambda y: y + 0, device="interpreter"),
    "callback": hlow.jit(lambda y: jax.pure_callback(np.array, jax.ShapeDtypeStruct((4,), "float32"), y)),
    "while": hlow.jit(lambda y: lax.while_loop(lambda y: y[1] < 1, lambda y: y + 9, y)),
    "donation": hlow.jit(lambda y: jnp.abs(y), donate_argnums=0),
}


def test_every_reader_waits():
    slow = Gated(lambda x: x * 2, milliseconds=100)
    for number, (name, read) in enumerate(READERS.items(), 1):
        read(on_hlow(range(4)))  # compiling would take longer than the job
        y = slow.call(on_hlow(np.arange(4) * number))
        assert np.asarray(read(y)).tolist() == [number * each for each in DOUBLED], name


def test_a_donor_is_overwritten_in_place_and_only_after_its_readers():
    slow, negate = Gated(lambda x: x * 2, milliseconds=100), hlow.jit(lambda x: -x, donate_argnums=0)
    x = negate(on_hlow([0, -1, -2, -3]))
    place, y = x.unsafe_buffer_pointer(), slow.call(x)
    z = negate(x)
    assert x.is_deleted() and z.unsafe_buffer_pointer() == place
    assert y.tolist() == DOUBLED and z.tolist() == [0, -1, -2, -3]


@pytest.mark.parametrize("donated", [0, 1, (0, 1)])
def test_an_array_that_is_given_twice_may_be_donated(donated):
    mix = hlow.jit(lambda a, b: (a[::-1] + b, b[::-1] * 2 - a), donate_argnums=donated)
    mix(on_hlow(range(4)), on_hlow(range(4)))
    y = Gated(lambda x: x * 2, milliseconds=100).call(on_hlow(range(4)))
    assert [each.tolist() for each in mix(y, y)] == [[6, 6, 6, 6], [12, 6, 0, -6]]


def test_the_work_in_flight_is_bounded():
    slow, increment = Gated(lambda x: x, milliseconds=100), hlow.jit(lambda x: x + 1)
    x, depths = slow.call(increment(on_hlow(range(4)))), []
    for _ in range(300):
        x = increment(x)
        depths.append(QUEUE.submitted - QUEUE.finished)
    assert x[0] == 301 and max(depths) <= tuning.MOST_QUEUED_CALLS + 1
    native_of(slow.call).weight = ROOM + 1
    results = [slow.call(x) for _ in range(3)]
    assert QUEUE.submitted - QUEUE.finished <= 1 and results[2][0] == 301


def test_another_thread_does_not_wait_behind_this_ones_work(gated):
    other = Gated(lambda x: x + 1, milliseconds=0)
    y = gated.call(on_hlow(range(4)))
    with ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: other.call(on_hlow(range(4))).tolist()).result() == [1, 2, 3, 4]
    assert not y.is_ready()


def test_threads_that_share_donate_and_delete_arrays(monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_QUEUED_COST", 0)
    size = 50_000
    first = on_hlow(np.zeros(size))
    steps = [hlow.jit(lambda x: x + 1, donate_argnums=donated).lower(first).compile() for donated in ((), 0)]
    steps.append(hlow.jit(lambda x: lax.while_loop(lambda y: y[0] <= x[0], lambda y: y + 1, x)))
    shared, before = [(first, 0)] * 4, QUEUE.submitted

    def work(seed):
        rng = random.Random(seed)
        for _ in range(150):
            x, count = rng.choice(shared)
            x = steps[0](x)
            for _ in range(more := rng.randrange(4)):
                old, x = x, rng.choice(steps)(x)
                if rng.random() < 0.3:
                    old.delete()
            shared[rng.randrange(4)] = x, count + 1 + more
            if rng.random() < 0.3:
                assert (np.asarray(x) == count + 1 + more).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert all((np.asarray(x) == count).all() for x, count in shared) and QUEUE.submitted > before


def test_jaxs_flag_turns_it_off():
    script = """
        import jax, numpy as np
        from hlow.jax.pjrt.work_queue import QUEUE

        jax.config.update("jax_cpu_enable_async_dispatch", False)
        x = np.ones((512, 512), np.float32)
        print(jax.jit(lambda x: x @ x)(x).max(), QUEUE.submitted)
    """
    assert run_script(script, JAX_PLATFORMS="hlow") == "512.0 0\n"


def test_ctrl_c_a_fork_and_an_exit_with_work_in_flight():
    script = """
        import atexit, os, signal, threading, warnings
        atexit.register(lambda: print(QUEUE.submitted == QUEUE.retired, slow.call(x).tolist()))
        from support.gates import Gated, on_hlow
        from hlow.jax.pjrt.work_queue import QUEUE

        x, gated, slow = on_hlow(range(4)), Gated(lambda x: x * 2), Gated(lambda x: x + 1, milliseconds=200)
        y = gated.call(x)
        try:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            y.tolist()
        except KeyboardInterrupt:
            print(y.is_ready())
        gated.open()
        z = slow.call(y)
        warnings.simplefilter("ignore")
        if not (child := os.fork()):
            os._exit(int(slow.call(z).tolist()[3]))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), z.tolist())
        before = QUEUE.submitted
        slow.call(slow.call(z))
        print(QUEUE.submitted - before)
    """
    tests = os.path.dirname(os.path.dirname(__file__))
    printed = run_script(f"\n        import sys; sys.path.append({tests!r})" + script, JAX_PLATFORMS="hlow")
    assert printed.splitlines() == ["False", "8 [1.0, 3.0, 5.0, 7.0]", "2", "True [1.0, 2.0, 3.0, 4.0]"]
