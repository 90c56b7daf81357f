"""Ctrl-C stops an endless loop, and the program can then be run again."""

import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import hlow
from hlow.system.resources import usable_threads

DEVICES = ["cpu", "cuda-sim", "interpreter"]
# It ends only if its counter starts even, and not above 0.
LOOP = """
    test { s = (s32[], f32[SIZE]) parameter(0)  i = get-tuple-element(s), index=0
           ROOT t = compare(i, s32[] constant(0)), direction=NE }
    step { s = (s32[], f32[SIZE]) parameter(0)  i = get-tuple-element(s), index=0  x = get-tuple-element(s), index=1
           ROOT t = tuple(add(i, s32[] constant(2)), add(x, x)) }
    ENTRY e { ROOT w = while(tuple(s32[] parameter(0), f32[SIZE] parameter(1))), condition=test, body=step }"""
# It counts far, so its trips are known when it is compiled.
COUNTED = """
    test { s = (s64[], f32[]) parameter(0)  i = get-tuple-element(s), index=0
           ROOT t = compare(i, s64[] constant(1000000000000000)), direction=LT }
    step { s = (s64[], f32[]) parameter(0)  i = get-tuple-element(s), index=0  x = get-tuple-element(s), index=1
           ROOT t = tuple(add(i, s64[] constant(1)), cosine(x)) }
    ENTRY e { ROOT w = while(tuple(s64[] constant(0), f32[] parameter(0))), condition=test, body=step }"""


@contextmanager
def interrupted():
    """Ctrl-C comes once the block has worked for a while. Time is the processor's, whatever the machine's load."""
    sent, is_over, main = [], threading.Event(), threading.main_thread().ident

    def press():
        start = time.process_time()
        while time.process_time() < start + 0.1:
            if is_over.wait(0.01):
                return
        sent.append(time.process_time())
        signal.pthread_kill(main, signal.SIGINT)

    if threading.get_ident() != main:
        pytest.skip("signals go to the main thread")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        is_over.set()
        signal.signal(signal.SIGINT, before)
    assert time.process_time() - sent[0] < usable_threads()  # a second


@pytest.mark.parametrize("size", [1, 300_000], ids=["tiny", "large"])
@pytest.mark.parametrize("device", DEVICES)
def test_an_endless_loop_stops(device, size):
    size = min(size, 20_000) if device == "cuda-sim" else size
    run, x = hlow.compile(LOOP.replace("SIZE", str(size)), device), np.ones(size, np.float32)
    with interrupted():
        np.asarray(run(1, x)[0])
    assert np.asarray(run(-6, x)[1]).min() == 8


@pytest.mark.parametrize("device", DEVICES)
def test_a_long_counted_loop_stops(device):
    run = hlow.compile(COUNTED, device)
    with interrupted():
        np.asarray(run(1.0)[1])


@pytest.mark.parametrize("device", DEVICES)
def test_a_jitted_loop_stops(device):
    jax = pytest.importorskip("jax")
    run = hlow.jit(lambda n: jax.lax.while_loop(lambda i: i != 0, lambda i: i + 2, n), device=device)
    assert run(-2) == 0
    with interrupted():
        run(1).block_until_ready()
    assert run(-4) == 0


@pytest.mark.parametrize("endless", [[0], [63], slice(None)], ids=["the caller's", "a worker's", "all"])
def test_a_parallel_loop_stops(endless):
    jax = pytest.importorskip("jax")
    count = np.full(64, -50_000, np.int32)
    each = jax.jit(lambda n: jax.lax.while_loop(lambda i: i != 0, lambda i: i + 2, n))
    run = hlow.compile(hlow.lower(lambda ns: jax.lax.map(each, ns), count), "cpu", threads=2)
    assert run.explain().loops[0].note.startswith("in parallel")
    odd = count.copy()
    odd[endless] = 1
    with interrupted():
        run(odd)
    assert not run(count)[0].any()


def replicas_left():
    threads = [each for each in threading.enumerate() if each.name.startswith("hlow replica")]
    for thread in threads:
        thread.join(10)
    return [thread for thread in threads if thread.is_alive()]


@pytest.mark.parametrize("device", DEVICES)
def test_replicas_stop_on_their_own_threads(device):
    run, x = hlow.compile(LOOP.replace("SIZE", "1"), device, replicas=2), np.ones(1, np.float32)
    with interrupted():
        run.run_replicas([[1, x], [3, x]])
    assert not replicas_left()
    with pytest.raises(hlow.ArgumentError, match="replica 1: argument arg1"):
        run.run_replicas([[1, x], [1, None]])
    assert not replicas_left()
    assert [np.asarray(y)[0] for _, y in run.run_replicas([[-2, x], [-4, x]])] == [2, 4]


def test_a_replica_that_waits_for_its_infeed_stops_when_another_fails():
    run = hlow.compile("x = f32[] parameter(0)  i = (f32[], token[]) infeed(token[] after-all())", replicas=2)
    run.infeed.timeout = None
    with pytest.raises(hlow.ArgumentError, match="replica 1"):
        run.run_replicas([[1.0], [None]])
    assert not replicas_left()
