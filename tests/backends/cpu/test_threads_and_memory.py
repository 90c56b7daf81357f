import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import run_script
from support.programs_by_hand import builtin_for

from hlow import DeviceError
from hlow.backends.cpu.runtime.abi import Slot
from hlow.backends.cpu.runtime.allocator import ALLOCATOR, allocate, release, trim
from hlow.ir import DType, Shape
from hlow.llvm.runtime_functions import WORD, address_of

MOST = 64
TALLY = Shape(DType.S64, (MOST,))


@functools.cache
def tallying(threads, pause=0, **options):
    """Tasks that each count their runs, and note their `local` and twice a subnormal number."""

    def task(k, outputs, number, local):
        counts, places, doubles = (k.load(outputs + i * WORD) + number * WORD for i in range(3))
        tiny = k.load(doubles).bitcast(DType.F64)
        k.store(doubles, (tiny + tiny).bitcast(DType.S64))
        k.store(places, local)
        if pause:
            k.call("usleep", pause)
        k.atomic_rmw("add", counts, 1)

    def run(k, context, inputs, outputs, scratch):
        with k.loop(0, MOST * WORD, WORD) as offset:
            for i, start in enumerate((0, 0, 1)):
                k.store(k.load(outputs + i * WORD) + offset, start)
        k.call(k.load(context + Slot.PARALLEL_FOR * WORD), context, k.address_of(task), outputs, k.load(k.load(inputs)))

    return builtin_for(run, [Shape(DType.S64)], [TALLY] * 3, local_bytes=100, threads=threads, **options)


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_each_task_runs_once(threads):
    for count in [*range(MOST + 1)] * 20:
        counts, places, _ = tallying(threads)(np.array(count))
        assert counts.tolist() == [1] * count + [0] * (MOST - count)
        assert count == 0 or np.ptp(places[:count]) < 128 * threads


def test_workers_take_part_with_memory_of_their_own():
    _, places, _ = tallying(3, pause=5000)(np.array(MOST))
    assert np.diff(np.unique(places)).tolist() == [128, 128]
    assert places[0] == places.min() and places[0] % 64 == 0


def test_callers_with_different_thread_counts_share_the_pool():
    def call_often(threads):
        results = [tallying(threads)(np.array(MOST)) for _ in range(500)]
        return all((counts == 1).all() and np.ptp(places) < 128 * threads for counts, places, _ in results)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call_often, [2, 8, 3, 8, 2, 1, 8, 3]))


def test_flushing_holds_on_every_thread_for_one_call_only():
    for flushes in False, True, False:
        _, _, doubles = tallying(3, pause=200, flush_subnormals=flushes)(np.array(MOST))
        assert doubles.tolist() == [0 if flushes else 2] * MOST
        assert (np.array([5e-324]) * 2).view(np.int64) == 2


def native(function):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address_of(function))


def test_blocks_are_aligned_and_as_large_as_asked():
    sizes = [0, 1, 8191, 8192, 8193, 9216, 9217, 16383, 16384, 16385, 1 << 22, (1 << 22) + 1]
    for _ in range(2):
        blocks = [native(allocate)(size) for size in sizes]
        for i, (block, size) in enumerate(zip(blocks, sizes)):
            assert block and block % 64 == 0
            ctypes.memset(block, i, size)
        for i, (block, size) in enumerate(zip(blocks, sizes)):
            assert ctypes.string_at(block, size) == bytes([i]) * size
            native(release)(block)
        sizes.reverse()


def test_a_result_is_recycled_only_once_nothing_views_it():
    run = builtin_for(lambda k, context, inputs, outputs, scratch: 0, [], [Shape(DType.U8, (1 << 20,))])
    view = run()[0][:10]
    address = view.ctypes.data
    other = run()[0]
    assert other.ctypes.data != address
    del view
    assert run()[0].ctypes.data == address


def test_the_allocator_holds_no_more_than_its_limit():
    native(trim)(0)
    limit, ALLOCATOR.limit = ALLOCATOR.limit, 1 << 20
    try:
        for block in [native(allocate)(100_000 * n) for n in range(1, 20)]:
            native(release)(block)
            assert 0 < ALLOCATOR.held <= 1 << 20
    finally:
        ALLOCATOR.limit = limit


def test_a_child_does_not_inherit_a_locked_allocator():
    script = """
        import os, numpy as np, hlow
        from hlow.backends.cpu.runtime.allocator import ALLOCATOR

        run = hlow.compile("y = negate(f32[9000] parameter(0))")
        ALLOCATOR.lock = 1  # as if another thread were changing its lists
        if os.fork() == 0:
            print(ALLOCATOR.lock or run(np.ones(9000, np.float32))[0].sum(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_script(script) == "-9000.0\n"


@pytest.mark.parametrize("outputs, scratch", [([Shape(DType.U8, (1 << 58,))], 0), ([], 1 << 58), ([], 1 << 70)])
def test_running_out_of_memory_is_an_error(outputs, scratch):
    run = builtin_for(lambda k, context, inputs, outputs, scratch: 0, [], outputs, scratch_bytes=scratch)
    with pytest.raises(DeviceError, match="out of memory"):
        run()


def test_a_block_beyond_what_the_process_may_have_is_refused_before_it_is_touched():
    run = builtin_for(lambda k, context, inputs, outputs, scratch: 0, [], [Shape(DType.U8, (1 << 24,))])
    largest, ALLOCATOR.largest = ALLOCATOR.largest, 1 << 23
    try:
        with pytest.raises(DeviceError, match="out of memory"):
            run()
    finally:
        ALLOCATOR.largest = largest
    assert run()[0].size == 1 << 24
