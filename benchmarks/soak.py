"""Memory over a million calls and 10,000 compiles, through `hlow.compile` and through `hlow.jit`. It passes or fails.

    python benchmarks/soak.py [--calls 1000000] [--compiles 10000] [--match REGEX]

Each trial has a process of its own. Its first fifth is a warm-up, in which caches of bounded size fill. Over the rest,
resident memory may grow by no more than an allocator's jitter, what llvmlite leaks, and the kernel cache's bound.
Linux only.
"""

import argparse
import gc
import multiprocessing
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import hlow
from hlow.llvm import kernel_cache

ALLOWED = 1 << 20  # bytes
LEAKED_BY_LLVMLITE = 2 << 10  # bytes for each compile: a pass builder's table, with malloc's overhead
X = np.ones(4096, np.float32)  # large enough for its results to be recycled


def text_adding(n):
    return f"b = f32[4096] broadcast(f32[] constant({n})), dimensions={{}}  y = add(f32[4096] parameter(0), b)"


def plain_calls():
    run = hlow.compile(text_adding(1))
    return lambda i: run(X)


def calls_by_name_with_a_callback():
    hlow.register_custom_call("double", lambda x: x + x)
    run = hlow.compile('y = f32[] custom-call(f32[] parameter(0)), custom_call_target="double"')
    return lambda i: run(arg0=float(i))


def jitted_calls():
    run = hlow.jit(lambda x: x + 1)
    x = run(X)
    return lambda i: run(x)


def compiles():
    return lambda i: hlow.compile(text_adding(i), cache=False)(X)


def compiles_through_the_cache():
    return lambda i: hlow.compile(text_adding(i // 10), cache=True)(X)


def jitted_compiles():
    x = hlow.jit(lambda x: x)(X)
    return lambda i: hlow.jit(lambda x: x + i, compiler_options={"cache": False})(x)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth(trial, rounds):
    step = trial()
    for i in range(rounds // 5):
        step(i)
    before = resident_bytes()
    for i in range(rounds // 5, rounds):
        step(i)
    return resident_bytes() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--compiles", type=int, default=10_000)
    parser.add_argument("--match", default="", help="only trials whose name matches")
    args = parser.parse_args()
    trials = dict.fromkeys((plain_calls, calls_by_name_with_a_callback, jitted_calls), args.calls)
    trials |= dict.fromkeys((compiles, compiles_through_the_cache, jitted_compiles), args.compiles)
    has_failed = False
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HLOW_CACHE_DIR"] = cache
        for trial, rounds in trials.items():
            if re.search(args.match, trial.__name__):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    grown = process.submit(growth, trial, rounds).result()
                allowed = ALLOWED
                if "compiles" in trial.__name__:
                    allowed += kernel_cache.MOST_BYTES + LEAKED_BY_LLVMLITE * (rounds - rounds // 5)
                has_failed |= grown > allowed
                verdict = "FAIL" if grown > allowed else "pass"
                print(f"{verdict}  {trial.__name__:32}{rounds:10,} rounds {grown / 1024:+10,.0f} kB", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
