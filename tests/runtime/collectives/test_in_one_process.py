"""The native collectives: their reducers, their rows, and more devices than processors."""

import ctypes
import functools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.collectives import reducer, spelled
from support.waiting import wait_until

import hlow
from hlow.backends.cpu.runtime import blas_threads
from hlow.backends.cpu.runtime.abi import BlasUse, Slot
from hlow.backends.cpu.runtime.context import ProgramSettings
from hlow.buffers.thunks import Call, walk
from hlow.ir import DType
from hlow.llvm.runtime_functions import WORD, address_of
from hlow.llvm.structs import Words, words_at
from hlow.runtime.collectives import members, rendezvous, threads
from hlow.runtime.collectives.communicator import Communicator
from hlow.runtime.devices import backend_of

ADD = reducer("add", np.float32)


@pytest.fixture
def processors(monkeypatch):
    return lambda count: monkeypatch.setattr(threads, "usable_threads", lambda: count)


def tree(function, xs):
    while len(xs) > 1:
        xs = [functools.reduce(function, xs[i : i + 2]) for i in range(0, len(xs), 2)]
    return xs[0]


@pytest.mark.parametrize(
    ("op", "types"),
    [
        ("add", "f32 f64 c64 s8 s4"),
        ("multiply", "bf16 f16 u32"),
        ("maximum", "f32 f8e4m3fn u8 pred"),
        ("minimum", "f16 s16"),
        ("and", "pred"),
        ("xor", "u4"),
    ],
)
def test_a_plain_reducer_gives_the_bits_of_the_op_itself(op, types):
    rng = np.random.default_rng(0)
    for name in types.split():
        dtype = DType[name.upper()]
        values = rng.standard_normal((5, 2 * 71)) * 4
        values[0, :3], values[3, 1:4] = (np.nan, 0, -0.0) if dtype.is_float else 1, -0.0
        values = values.view(complex) if dtype.is_complex else values[:, :71]
        xs = list((values if dtype.is_float or dtype.is_complex else values.astype(int)).astype(dtype.numpy))
        pair = f"a = {name}[SIZE] parameter(0)  b = {name}[SIZE] parameter(1)  c = {op}(a, b)"
        once = hlow.compile(pair.replace("SIZE", "71"), "interpreter")
        expected = tree(lambda a, b, once=once: once(a, b)[0], xs)
        text = f"y = all-reduce({name}[71] parameter(0)), to_apply={{ {pair.replace('SIZE', '')} }}"
        for (y,) in hlow.compile(text, replicas=5).run_replicas([[x] for x in xs]):
            assert str(y.tolist()) == str(expected.tolist()), name


@pytest.mark.parametrize(("device", "count"), [("cpu", 1), ("cpu", 64), ("interpreter", 64)])
def test_large_arrays_along_an_inner_axis(device, count, processors):
    processors(count)
    xs = list(np.random.default_rng(0).standard_normal((3, 37, 6, 1001), np.float32))
    text = f"""x = {spelled(xs[0])} parameter(0)
        a = f32[37,18,1001] all-gather(x), dimensions={{1}}   b = f32[37,6,1001] all-to-all(x), dimensions={{1}}
        c = f32[37,2,1001] reduce-scatter(x), dimensions={{1}}, {ADD}   d = all-reduce(negate(x)), {ADD}
        e = collective-permute(x), source_target_pairs={{{{0,2}}}}   ROOT t = tuple(a, b, c, d, e, x)"""
    total, pieces = tree(np.add, xs), [np.split(x, 3, 1) for x in xs]
    for i, found in enumerate(hlow.compile(text, device, replicas=3, threads=8).run_replicas([[x] for x in xs])):
        gathered, exchanged = np.concatenate(xs, 1), np.concatenate([each[i] for each in pieces], 1)
        expected = gathered, exchanged, np.split(total, 3, 1)[i], -total, xs[0] * (i == 2), xs[i]
        for y, wanted in zip(found, expected, strict=True):
            np.testing.assert_array_equal(y, wanted)


def test_collectives_need_no_python_no_copy_and_no_scratch(monkeypatch):
    text = f"""x = f32[8,1024] parameter(0)   a = f32[8,2048] all-gather(x), dimensions={{1}}
        b = f32[8,512] reduce-scatter(x), dimensions={{1}}, {ADD}
        c = f32[8,1024] all-to-all(x), dimensions={{1}}
        d = all-reduce(negate(f32[99999] parameter(1))), {ADD}   ROOT t = tuple(a, b, c, d)"""
    run = hlow.compile(text, replicas=2)
    plan = backend_of("cpu").generate(run._build.compilation).plan
    assert sorted(isinstance(thunk, Call) for thunk in walk(plan.thunks)) == [False] + [True] * 4
    assert plan.scratch_bytes == 0
    monkeypatch.delattr(Communicator, "run")
    results = run.run_replicas([[np.ones((8, 1024), np.float32), np.ones(99999, np.float32)]] * 2)
    assert [[y.mean() for y in each] for each in results] == [[1, 2, 1, -2]] * 2


def counted_loop(state, trips, step):
    head = f"s = (s32[], {state}) parameter(0)  i = get-tuple-element(s), index=0  v = get-tuple-element(s), index=1"
    condition = f"{{ {head}  ROOT c = compare(i, s32[] constant({trips})), direction=LT }}"
    body = f"{{ {head}  {step}  ROOT t = tuple(add(i, s32[] constant(1)), w) }}"
    return f"w = while(tuple(s32[] constant(0), {state} parameter(0))), condition={condition}, body={body}"


@pytest.mark.parametrize(("n", "count", "size"), [(64, 2, 3), (8, 1, 9000), (8, 3, 9000), (4, 4, 2000)])
def test_many_rounds_in_overlapping_groups(n, count, size, processors):
    processors(count)
    ring = ",".join(f"{{{i},{(i + 1) % n}}}" for i in range(n))
    step = f"""p = collective-permute(v), source_target_pairs={{{ring}}}
        q = all-reduce(p), replica_groups=[{n // 2},2]<=[{n}], {reducer("add", np.uint32)}
        r = all-reduce(multiply(q, v)), {reducer("xor", np.uint32)}   w = add(add(q, v), r)"""
    xs = np.random.default_rng(0).integers(1 << 32, size=(n, size), dtype=np.uint32)
    results = hlow.compile(counted_loop(f"u32[{size}]", 20, step), replicas=n).run_replicas([[x] for x in xs])
    for _ in range(20):
        pairs = np.roll(xs, 1, 0).reshape(n // 2, 2, size).sum(1, dtype=np.uint32).repeat(2, 0)
        xs = pairs + xs + np.bitwise_xor.reduce(pairs * xs)
    np.testing.assert_array_equal([y for _, y in results], xs)


def test_no_more_members_run_than_there_are_processors(processors):
    def work(k, member, counts):
        with k.loop(0, 20):
            k.call(rendezvous.take_turn, member)
            k.atomic_rmw("max", counts + WORD, k.atomic_rmw("add", counts, 1) + 1)
            k.call("usleep", 100)
            k.atomic_rmw("sub", counts, 1)
            k.call(rendezvous.give_turn, member)

    processors(2)
    clique, counts = threads.Clique(8, None), Words([0, 0])
    call = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(address_of(work))
    members = [threading.Thread(target=call, args=(clique.native.member(i).address, counts.address)) for i in range(8)]
    for action in threading.Thread.start, threading.Thread.join:
        for member in members:
            action(member)
    assert words_at(counts.address, 2) in ([0, 1], [0, 2])
    assert clique.native.free_turns == 2


def test_a_member_keeps_its_turn_while_it_holds_the_blas(processors):
    """The next one might wait for the BLAS, with the turn that this one needs to let go of it."""

    def poll_in_a_parallel_loop(k, member, context):
        k.call(blas_threads.use_blas, context, BlasUse.SERIAL)
        k.call("pthread_setspecific", members.THREAD_LOCALS.member_key, member)
        k.call(members._poll, context)
        k.call("pthread_setspecific", members.THREAD_LOCALS.member_key, 0)
        k.call(blas_threads.use_blas, context, BlasUse.NONE)

    def call(function, *words):
        ctypes.CFUNCTYPE(None)(address_of(function))(*map(ctypes.c_int64, words))

    def users_of_the_blas_in_its_turn():
        call(rendezvous.take_turn, second)
        users = blas_threads.BLAS.users
        call(rendezvous.give_turn, second)
        return users

    processors(1)
    clique, settings = threads.Clique(2, None), ProgramSettings.new()
    first, second = (clique.native.member(i).address for i in range(2))
    context = Words({Slot.PROGRAM: settings.address, Slot.MEMBER: first}.get(slot, 0) for slot in Slot)
    call(rendezvous.take_turn, first)
    with ThreadPoolExecutor(1) as pool:
        seen = pool.submit(users_of_the_blas_in_its_turn)
        wait_until(lambda: clique.native.first_queued)
        call(poll_in_a_parallel_loop, first, context.address)
        call(rendezvous.give_turn, first)
    assert seen.result() == 0


def test_callbacks_may_wait_for_one_another_on_one_processor(processors):
    processors(1)
    barrier = threading.Barrier(3, timeout=300)
    hlow.register_custom_call("together", lambda x: x + barrier.wait())
    text = f'h = f32[] custom-call(f32[] parameter(0)), custom_call_target="together"  y = all-reduce(h), {ADD}'
    try:
        assert hlow.compile(text, replicas=3).run_replicas([[1.0]] * 3) == [(6,)] * 3
    finally:
        hlow.register_custom_call("together", None)


def test_an_endless_loop_does_not_keep_the_only_processor(processors):
    processors(1)
    test = "{ i = s32[] parameter(0)  c = compare(i, s32[] constant(0)), direction=NE }"
    step = "{ i = s32[] parameter(0)  j = add(i, s32[] constant(2)) }"
    text = f"""w = while(s32[] parameter(0)), condition={test}, body={step}
        y = s32[] custom-call(w), custom_call_target="refuse" """
    hlow.register_custom_call("refuse", lambda x: 1 // int(x))
    try:
        with pytest.raises(hlow.ExecutionError, match=r"replica 1: .*ZeroDivisionError"):
            hlow.compile(text, replicas=2).run_replicas([[1], [-2]])
    finally:
        hlow.register_custom_call("refuse", None)


def test_jax_launches_on_device_threads():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("on_device_threads.py")]
    environment = {**os.environ, "JAX_PLATFORMS": "hlow", "HLOW_DEVICE": "cpu"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
