"""hlow against this machine's own limits, measured in the same run; and its fixed costs.

python benchmarks/limits.py
"""

import ctypes
import functools
import operator
import subprocess
import sys
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from kernels import adam, columns, rows, square_add, stream
from registry import Data
from targets import exit_status, hold

import hlow
from hlow.ir import DType
from hlow.llvm.builder import Kernel, Unit
from hlow.llvm.linker import link
from hlow.llvm.pointers import Pointer
from hlow.llvm.processors import host_target
from hlow.system.resources import usable_threads

THREADS = usable_threads()
POOL = ThreadPoolExecutor(THREADS)
CHAINS, TRIPS = 12, 50_000_000  # independent FMAs in flight, and rounds of them


def best_rates(*pairs, rounds=15):
    """For each pair of an amount and a call, the most that it does in a second. The calls take turns."""
    times = np.min([[timeit.timeit(call, number=1) for _, call in pairs] for _ in range(rounds)], axis=0)
    return [amount / seconds / 1e9 for (amount, _), seconds in zip(pairs, times)]


def last_level_cache():
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes), default=32 << 20)


def plain_copy(nbytes):
    """The bytes that NumPy's copy reads and writes, and a call that does it on every thread."""
    sources, targets = (np.array_split(np.ones(nbytes, np.uint8), THREADS) for _ in range(2))
    return 2 * nbytes, lambda: list(POOL.map(np.copyto, targets, sources))


def only_fmas():
    target = host_target()
    k, lanes = Kernel(Unit(target), "peak"), target.lanes(DType.F32)
    memory = Pointer.parameter(k)
    x = memory.load(DType.F32, lanes)
    chains = [k.variable(x + i) for i in range(CHAINS)]
    with k.loop(0, TRIPS):
        for chain in chains:
            chain.set(k.multiply_add(x, x, chain.get()))
    memory.store(sum(chain.get() for chain in chains))
    k.finish(prefix="")
    library = link(k.unit.text(), target, ["peak"])
    zeros = np.zeros((THREADS, 64), np.float32)

    def call():
        peak = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("peak"))
        list(POOL.map(peak, [row.ctypes.data for row in zeros]))

    return 2 * lanes * CHAINS * TRIPS * THREADS, call


def compiled(function, *arguments):
    run = hlow.compile(hlow.lower(function, *arguments), cache=False)
    return sum(x.nbytes for x in (*arguments, *run(*arguments))), functools.partial(run, *arguments)


class Large(Data):
    """The suite's workloads, with each array as large as asked."""

    def __init__(self, elements, rank):
        super().__init__(gpu=False, jitter=None)
        self.side = round(elements ** (1 / rank))

    def size(self, cpu, gpu=None):
        return self.side


def main():
    nbytes = 4 * last_level_cache()
    print(f"{THREADS} threads; arrays of {nbytes >> 20} MB")
    for workload in (stream, adam, rows, columns, square_add):
        ours, copy = best_rates(
            compiled(*workload(Large(nbytes // 4, 1 if workload is adam else 2))), plain_copy(nbytes)
        )
        hold(ours >= 0.8 * copy, f"{workload.__name__:12}{ours:7.1f} GB/s, {ours / copy:4.0%} of a copy's {copy:.1f}")

    n = 2048
    ours, peak = best_rates(
        (2 * n**3, compiled(operator.matmul, *np.ones((2, n, n), np.float32))[1]), only_fmas(), rounds=40
    )
    hold(ours >= 0.85 * peak, f"{'GEMM':12}{ours:7.1f} GFLOP/s, {ours / peak:4.0%} of the peak's {peak:.1f}")

    x = np.ones(8, np.float32)
    run = hlow.compile(hlow.lower(lambda x, y: x * y + 1, x, x))
    microseconds = min(timeit.repeat(lambda: run(x, x), number=100_000, repeat=5)) * 10
    hold(microseconds <= 1, f"a tiny call: {microseconds:.2f} us")
    for statement in ("import hlow", "import hlow; hlow.compile"):
        script = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
        seconds = min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5))
        hold(seconds < 0.25, f"{statement}: {seconds:.3f} s")


if __name__ == "__main__":
    main()
    sys.exit(exit_status())
