"""hlow among threads, across forks, short of memory and over a long life. `benchmarks/soak.py` runs for longer."""

import gc
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.pipeline import module_of, whole_numbers
from support.processes import run_script

import hlow
from hlow.system.compiling import compiling

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux about the process")

# It shares work among threads, and uses both scratch and each thread's own memory.
TWO_DOTS = """
    x = f32[200,SIZE] parameter(0)
    g = f32[SIZE,SIZE] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}
    ROOT y = f32[200,SIZE] dot(x, g), lhs_contracting_dims={1}, rhs_contracting_dims={0}
"""
PRELUDE = """
import gc, os, signal, sys, threading, time
import numpy as np, hlow

def adding(n, size=2_000_000):
    return f"b = f32[{size}] broadcast(f32[] constant({n})), dimensions={{}}  y = add(f32[{size}] parameter(0), b)"

def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(280)
        try:
            print(work(), flush=True)
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

x = np.ones(2_000_000, np.float32)
"""


def lines_of(script):
    return run_script(PRELUDE + textwrap.dedent(script), OPENBLAS_NUM_THREADS="1").splitlines()


def at_once(work):
    start = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: (start.wait(), work(number)), range(8)))


def check_two_dots(run, size, seed):
    (x,) = whole_numbers(module_of(TWO_DOTS.replace("SIZE", str(size))).entry.parameter_shapes, seed)
    wanted = x @ (x.T @ x)
    for _ in range(20):
        np.testing.assert_array_equal(np.asarray(run(x)).reshape(x.shape), wanted)


@pytest.mark.parametrize("device, size", [("cpu", 150), ("interpreter", 20), ("cuda-sim", 3)])
def test_eight_threads_call_one_executable(device, size):
    run = hlow.compile(TWO_DOTS.replace("SIZE", str(size)), device, threads=3, matmul_precision="highest")
    at_once(lambda number: check_two_dots(run, size, number))


@pytest.mark.parametrize("cache", [False, True])
def test_eight_threads_compile(cache):
    def work(number):
        size = 100 + number // 2  # two threads want each program
        check_two_dots(hlow.compile(TWO_DOTS.replace("SIZE", str(size)), cache=cache), size, number)

    at_once(work)
    assert gc.isenabled()


def test_eight_threads_start_the_plug_in_and_compile_through_jax():
    pytest.importorskip("jax")
    script = """
        from concurrent.futures import ThreadPoolExecutor
        start, shared = threading.Barrier(8), []

        def work(n):
            start.wait()
            shared.append(hlow.jit(lambda x: x.sum()))
            return [int(shared[0](hlow.jit(lambda x: x * n + i)(x[: 1000 + i]))) for i in range(3)]

        with ThreadPoolExecutor(8) as pool:
            print(list(pool.map(work, range(8))) == [[(n + i) * (1000 + i) for i in range(3)] for n in range(8)])
    """
    assert lines_of(script) == ["True"]


def test_the_collector_is_left_as_it_was_found():
    gc.disable()
    try:
        with compiling():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
    with pytest.raises(hlow.DeviceError, match="out of memory while compiling"), compiling():
        assert not gc.isenabled()
        raise MemoryError
    assert gc.isenabled()


def test_the_collector_starts_again_after_ctrl_c_in_the_cleaning_up(monkeypatch):
    class Interrupted(dict):
        def clear(self):
            raise KeyboardInterrupt

    monkeypatch.setattr("hlow.system.compiling._tables", [Interrupted()])
    with pytest.raises(KeyboardInterrupt), compiling():
        pass
    assert gc.isenabled()


def test_a_child_runs_compiles_and_is_interrupted():
    script = '''
        run = hlow.compile(adding(1), threads=3)
        endless = hlow.compile("""
            test { x = s32[] parameter(0)  z = s32[] constant(0)  ROOT t = pred[] compare(x, z), direction=NE }
            step { x = s32[] parameter(0)  two = s32[] constant(2)  ROOT y = s32[] add(x, two) }
            ENTRY e { x = s32[] parameter(0)  ROOT w = s32[] while(x), condition=test, body=step }""")

        def interrupted():
            try:
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                endless(1)
            except KeyboardInterrupt:
                return endless(-4)[0]

        signal.signal(signal.SIGINT, signal.default_int_handler)
        run(x), interrupted()
        in_child(lambda: f"{run(x)[0].min()} {hlow.compile(adding(2))(x)[0].min()} {interrupted()}")
        threading.Thread(target=endless, args=[1], daemon=True).start()  # it must not hold up the exit
    '''
    assert lines_of(script) == ["2.0 3.0 0"]


def test_a_fork_waits_for_a_compile_that_holds_a_lock():
    script = """
        from contextlib import nullcontext
        from hlow.system.progress import WATCHER

        run = hlow.compile('''func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
            %y = stablehlo.negate %x : tensor<?xf32>  return %y : tensor<?xf32> }''')
        is_midway = threading.Event()

        def compile_slowly():
            WATCHER.set(lambda stage: nullcontext(is_midway.set() or time.sleep(0.03)))
            run(x[:5])

        threading.Thread(target=compile_slowly).start()
        is_midway.wait()
        in_child(lambda: f"{gc.isenabled() and run(x[:3])[0]}")
    """
    assert lines_of(script) == ["[-1. -1. -1.]"]


def test_forks_come_while_other_threads_compile_and_run():
    script = """
        run, is_over = hlow.compile(adding(1), threads=3), False

        def repeat(work):
            while not is_over:
                assert work()[0][-1] == 2
                time.sleep(0.001)

        works = [lambda: run(x)] * 2 + [lambda: hlow.compile(adding(1, 9))(x[:9])] * 2
        threads = [threading.Thread(target=repeat, args=[work]) for work in works]
        for thread in threads:
            thread.start()
        for i in range(10):
            in_child(lambda: run(x)[0].min() + hlow.compile(adding(i))(x)[0].max())
        print(all(thread.is_alive() for thread in threads))
        is_over = True
    """
    assert lines_of(script) == [*(f"{3.0 + i}" for i in range(10)), "True"]


@on_linux
def test_workers_follow_the_affinity_and_use_no_time_while_idle():
    script = """
        def workers_after(**options):
            hlow.compile(adding(1), **options)(x)
            return hlow.backends.cpu.runtime.thread_pool.POOL.workers

        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(allowed)])
        print(workers_after())
        os.sched_setaffinity(0, sorted(allowed)[:2])
        print(workers_after() + 1 == hlow.system.resources.usable_threads(), workers_after(threads=8))
        time.sleep(0.3)
        before = time.process_time()
        time.sleep(0.5)
        print("idle" if time.process_time() - before < 0.01 else "busy")
    """
    assert lines_of(script) == ["0", "True 7", "idle"]


@on_linux
def test_out_of_memory_is_an_error_and_the_process_goes_on():
    script = """
        import resource

        GIGABYTE = 1 << 28  # of floats
        wide = f"b = f32[{GIGABYTE}] broadcast(f32[] parameter(0)), dimensions={{}}"
        sorted_wide = wide + f'''
            i = f32[{GIGABYTE}] iota(), iota_dimension=0
            s = sort(add(b, i)), dimensions={{0}},
                to_apply={{ a = f32[] parameter(0)  b = f32[] parameter(1)  r = compare(a, b), direction=GT }}
            y = f32[1] dynamic-slice(s, s32[] parameter(1)), dynamic_slice_sizes={{1}}'''
        strided = np.broadcast_to(np.float32(1), GIGABYTE)
        for device in "cpu", "interpreter", "cuda-sim":
            small, works = hlow.compile(adding(1, 9), device), []
            for text, arguments in (wide, [1.0]), (sorted_wide, [1.0, 0]), (adding(1, GIGABYTE), [strided]):
                works.append(lambda run=hlow.compile(text, device), arguments=arguments: run(*arguments))
            works.append(lambda: hlow.device_put(strided, device))
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
            for work in works:
                try:
                    work()
                except hlow.DeviceError as error:
                    print("out of memory" in str(error), np.asarray(small(x[:9])[0]).sum())
            resource.setrlimit(resource.RLIMIT_AS, [resource.getrlimit(resource.RLIMIT_AS)[1]] * 2)
    """
    assert lines_of(script) == ["True 18.0"] * 12


def test_out_of_memory_through_jax_is_its_usual_error():
    jax = pytest.importorskip("jax")
    with pytest.raises((jax.errors.JaxRuntimeError, hlow.HlowError), match=r"(?i)out of memory"):
        hlow.jit(lambda x: jax.numpy.full((1 << 20, 1 << 18), x))(1.0)
    assert hlow.jit(lambda x: x + 1)(1) == 2


@on_linux
def test_compiles_and_calls_leave_nothing_behind():
    script = """
        import ctypes

        class Usage(ctypes.Structure):
            _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f in_use g h".split()]

        def growth(work, rounds):
            sizes = []
            for first in 0, rounds:
                for i in range(first, first + rounds):
                    work(i)
                hlow.llvm.kernel_cache.forget()
                gc.collect()
                sizes.append(ctypes.CFUNCTYPE(Usage)(("mallinfo2", ctypes.CDLL(None)))())
            return sizes[1].in_use + sizes[1].mapped - sizes[0].in_use - sizes[0].mapped

        run, few = hlow.compile(adding(1, 4096)), x[:4096]
        print(growth(lambda i: run(few), 20_000) // 20_000)
        print(growth(lambda i: hlow.compile(adding(i, 4096))(few), 96) // 96)
        target = hlow.llvm.processors.host_target()
        print(growth(lambda i: hlow.llvm.machine_code.emit_object("define void @f() { ret void }", target), 50) // 50)
    """
    for_each_call, *for_each_compile = map(int, lines_of(script))
    lost_by_llvmlite = 1488  # bytes, in each pass builder; it has no call that frees them
    assert for_each_call < 1 and max(for_each_compile) - lost_by_llvmlite < 700
