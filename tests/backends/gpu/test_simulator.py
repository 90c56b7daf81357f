"""The simulator catches each kind of planted bug, and passes the same kernels without them."""

import signal
import threading
from contextlib import nullcontext

import numpy as np
import pytest
from support.gpu_programs import CASES, check, code_for, simulator, strategies_in

import hlow
from hlow.backends.gpu.emitters import reduction, strategy
from hlow.backends.gpu.emitters.atomics import combine_atomically
from hlow.backends.gpu.emitters.program import dialect_of
from hlow.backends.gpu.emitters.signature import KernelParameter, KernelSignature
from hlow.backends.gpu.runtime.driver import DeviceMemory
from hlow.backends.gpu.simulator.thread import SimulatedThread
from hlow.backends.gpu.targets import GFX942, SM_80
from hlow.codegen.arrays import Buffer
from hlow.codegen.indices import as_index, holds, value_of
from hlow.indexing import Index
from hlow.indexing.maps import Bound
from hlow.ir import Op, Shape
from hlow.ir.dtypes import F32, S32
from hlow.llvm.builder import Kernel, Unit
from hlow.llvm.machine_code import emit_assembly

THREADS = 128
ARRAY = Shape(S32, [THREADS])


def emitted(body, target, dialect, blocks=1):
    k = Kernel(Unit(target), "planted", index_type=S32)
    thread = dialect(k, THREADS, (blocks, 1))
    body(thread, Buffer(thread.buffer(ARRAY.nbytes, readonly=False), ARRAY, 16))
    thread.finish()
    return thread


def run(body, gpu=SM_80, blocks=1):
    """The array that `body(thread, array)` leaves, having started as 0, 1, 2..."""
    driver = simulator(gpu)
    thread = emitted(body, driver.target, driver.dialect, blocks)
    buffers = (KernelParameter("the array", ARRAY.nbytes, True),)
    signature = KernelSignature("planted", THREADS, (blocks, 1), buffers, tuple(thread.shared_sizes))
    (launch,) = driver.load(thread.k.unit.text(), [signature])
    array = np.arange(THREADS, dtype=np.int32)
    memory = DeviceMemory.holding(driver, array)
    launch([memory.address], [])
    driver.download(array, memory.address)
    return array


def reverse(thread, array, barrier=True, shift=0):
    shared = thread.shared(ARRAY)
    shared[thread.id + shift] = array[thread.id]
    if barrier:
        thread.barrier()
    array[thread.id] = shared[THREADS - 1 - thread.id]


def test_a_barrier_orders_shared_memory():
    assert run(reverse).tolist() == list(range(THREADS))[::-1]


@pytest.mark.parametrize("gpu", [SM_80, GFX942], ids=lambda gpu: gpu.processor)
@pytest.mark.parametrize("distance", [1, 16, -3])
def test_a_shuffle_reads_another_lane_of_the_same_warp(gpu, distance):
    def body(thread, array):
        received = thread.shuffle(array[thread.id], distance)
        with thread.k.when(holds(thread.k, [Bound(thread.id % gpu.warp_size + distance, 0, gpu.warp_size - 1)])):
            array[thread.id] = received

    own = np.arange(THREADS)
    exists = (own + distance) // gpu.warp_size == own // gpu.warp_size
    np.testing.assert_array_equal(run(body, gpu), np.where(exists, own + distance, own))


def test_using_a_lane_that_does_not_exist_is_reported():
    def body(thread, array):
        array[thread.id] = thread.shuffle(array[thread.id], 1)

    with pytest.raises(hlow.ExecutionError, match="byte 124 of the array depends on the order"):
        run(body)


@pytest.mark.parametrize("gpu", [SM_80, GFX942], ids=lambda gpu: gpu.processor)
def test_a_ballot_has_a_bit_for_each_lane(gpu):
    def body(thread, array):
        votes = thread.ballot((array[thread.id] % 3).eq(0))
        array[thread.id] = (votes >> (gpu.warp_size - 31)).cast(S32)

    warps = np.arange(THREADS).reshape(-1, gpu.warp_size)
    wanted = ((warps[:, -31:] % 3 == 0) << np.arange(31)).sum(1)
    np.testing.assert_array_equal(run(body, gpu), wanted.repeat(gpu.warp_size))


def exchange(thread, array, meet, within):
    """Reverses each stretch of `within` elements."""
    shared = thread.shared(ARRAY)
    shared[thread.id] = array[thread.id]
    meet(thread)
    array[thread.id] = shared[thread.id // within * within + (within - 1 - thread.id % within)]


def test_a_warp_barrier_orders_only_a_warp():
    got = run(lambda thread, array: exchange(thread, array, SimulatedThread.warp_barrier, 32))
    np.testing.assert_array_equal(got, np.arange(THREADS) ^ 31)
    with pytest.raises(hlow.ExecutionError, match="races with thread"):
        run(lambda thread, array: exchange(thread, array, SimulatedThread.warp_barrier, 64))


def test_counting_on_a_warp_to_run_in_lockstep_is_reported():
    """The results are right in both orders."""
    with pytest.raises(hlow.ExecutionError, match="races with thread"):
        run(lambda thread, array: exchange(thread, array, lambda _: thread.shuffle(array[thread.id], 1), 32))


@pytest.mark.parametrize("others", ["store", "load", "atomic"])
def test_a_race_in_shared_memory_that_changes_nothing_is_reported(others):
    def body(thread, array):
        k, shared, zero = thread.k, thread.shared(ARRAY), thread.k.constant(0, S32)
        with k.when(value_of(k, thread.id).eq(70)):
            shared[5] = zero
        with k.otherwise():
            if others == "atomic":
                combine_atomically(thread, shared, Index.of(5), Op.ADD, zero)
            else:
                shared.load(Index.of(5)) if others == "load" else shared.store(Index.of(5), zero)

    with pytest.raises(hlow.ExecutionError, match=r"races with thread \d+, .* byte 20 of shared array 0"):
        run(body)


@pytest.mark.parametrize(("shift", "thread", "byte"), [(1, 127, 512), (-1, 0, -4)])
def test_a_read_out_of_bounds_is_reported(shift, thread, byte):
    def body(thread, array):
        array[thread.id] = array[thread.id + shift]

    with pytest.raises(hlow.ExecutionError, match=f"thread {thread} .* out of bounds: byte {byte} of the array"):
        run(body)


def test_a_write_far_out_of_bounds_is_reported_and_not_made():
    def body(thread, array):
        array[thread.id * 10_000_000] = array[0]

    with pytest.raises(hlow.ExecutionError, match="out of bounds"):
        run(body)


def test_shared_memory_has_bounds_too():
    with pytest.raises(hlow.ExecutionError, match="out of bounds: byte 512 of shared array 0"):
        run(lambda thread, array: reverse(thread, array, shift=1))


def test_a_misaligned_wide_access_is_reported():
    with pytest.raises(hlow.ExecutionError, match="misaligned: byte 4 of the array"):
        run(lambda thread, array: array.pointer.at(1, S32).load(S32, 4, align=16))


@pytest.mark.parametrize("limit", [5, 64], ids=["within a warp", "whole warps"])
def test_a_barrier_that_some_threads_miss_is_reported(limit):
    def body(thread, array):
        with thread.k.when(value_of(thread.k, thread.id) < limit):
            thread.barrier()

    with pytest.raises(
        hlow.ExecutionError, match=f"missed a barrier.*thread {limit} .* has finished.*waits at barrier"
    ):
        run(body)


def test_threads_at_different_barriers_are_reported():
    def body(thread, array):
        with thread.k.when(value_of(thread.k, thread.id) < 32):
            thread.barrier()
        with thread.k.otherwise():
            thread.barrier()

    with pytest.raises(hlow.ExecutionError, match="waits at barrier 2, but thread 0 waits at barrier 1"):
        run(body)


def test_a_shuffle_that_some_lanes_miss_is_reported():
    def body(thread, array):
        with thread.k.when(value_of(thread.k, thread.id) < 40):
            thread.shuffle(array[0], 1)

    with pytest.raises(hlow.ExecutionError, match="waits at shuffle"):
        run(body)


def test_a_barrier_that_is_left_out_is_reported():
    with pytest.raises(hlow.ExecutionError, match=r"thread 63 of block \(0, 0\) races with thread 64"):
        run(lambda thread, array: reverse(thread, array, barrier=False))


@pytest.mark.parametrize("who", ["id", "block"])
def test_a_race_for_one_element_is_reported(who):
    def body(thread, array):
        array[3] = value_of(thread.k, getattr(thread, who))

    with pytest.raises(hlow.ExecutionError, match="byte 12 of the array depends on the order"):
        run(body, blocks=2)


def test_reading_shared_memory_that_nothing_wrote_is_reported():
    def body(thread, array):
        array[thread.id] = thread.shared(ARRAY)[thread.id]

    with pytest.raises(hlow.ExecutionError, match="depends on the order"):
        run(body)


def test_too_much_shared_memory_is_reported():
    with pytest.raises(hlow.ExecutionError, match="bytes of shared memory"):
        run(lambda thread, array: thread.shared(Shape(S32, [20_000])))


@pytest.mark.parametrize(
    ("threads", "grid", "buffers", "words"),
    [
        (1025, (1, 1), 1, "1025 threads to a block"),
        (1, (1 << 31, 1), 1, "blocks along x"),
        (1, (1, 65536), 1, "blocks along y"),
        (1, (1, 1), 513, "4104 bytes of parameters"),
    ],
)
def test_a_launch_that_cuda_would_refuse_is_reported(threads, grid, buffers, words):
    driver = simulator(SM_80)
    text = emitted(lambda *_: None, driver.target, driver.dialect).k.unit.text()
    (launch,) = driver.load(
        text, [KernelSignature("planted", threads, grid, (KernelParameter("", 0, False),) * buffers, ())]
    )
    with pytest.raises(hlow.ExecutionError, match=words):
        launch([0] * buffers, [])


def test_a_signal_stops_an_endless_loop_in_one_kernel():
    from jax import lax

    module = hlow.lower(lambda x: lax.while_loop(lambda x: x > 0, lambda x: x * x, x), np.float32(1))
    assert strategies_in(code_for(str(module))) == ["persistent loop"]
    endless = hlow.compile(module, "cuda-sim")
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        endless(np.float32(1))
    assert np.asarray(endless(np.float32(0.5))[0]) == 0


@pytest.mark.parametrize(
    ("name", "barrier"),
    [(name, "barrier") for name in ("transpose", "columns", "sort", "softmax", "dot")]
    + [("sort of long keys", "warp_barrier")],
)
def test_a_real_kernel_with_no_barriers_is_caught(name, barrier, monkeypatch):
    monkeypatch.setattr(SimulatedThread, barrier, lambda self: None)
    with pytest.raises(hlow.ExecutionError, match="cuda-sim found a fault"):
        check(CASES[name], simulator(SM_80))


@pytest.mark.parametrize(("name", "module"), [("loop", strategy), ("rows that share a warp", reduction)])
def test_a_real_kernel_that_ignores_its_ragged_edge_is_caught(name, module, monkeypatch):
    monkeypatch.setattr(module, "below", lambda k, i, limit: nullcontext(as_index(value_of(k, i), 0, limit - 1)))
    with pytest.raises(hlow.ExecutionError, match=r"<text>:\d+:\d+: error: .* out of bounds"):
        check(CASES[name], simulator(SM_80))
    monkeypatch.undo()
    check(CASES[name], simulator(SM_80))


def say(thread, array):
    with strategy.below(thread.k, thread.id, 2) as i:
        thread.printf('"%lld" is %g\n', array[i], array[i].cast(F32) + 0.5)


def test_printf_prints_once_for_each_thread(capfd):
    run(say)
    assert capfd.readouterr().out == '"0" is 0.5\n"1" is 1.5\n'


@pytest.mark.parametrize(("gpu", "function"), [(SM_80, "vprintf"), (GFX942, "printf")], ids=["sm_80", "gfx942"])
def test_printf_compiles_for_real_gpus(gpu, function):
    assert function in emit_assembly(emitted(say, gpu, dialect_of(gpu)).k.unit.text(), gpu)
