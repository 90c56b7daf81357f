"""The race on a GPU, with each workload's device memory beside XLA's and its bandwidth beside a copy's.

    gpu_targets.py [--match REGEX] [--json FILE]

It prints a table, and then each target and whether it holds. It exits with 1 if one does not.

    run, first   XLA's time over hlow's, as race.py measures them
    copy         bytes of arguments and results a second, over what a copy within the device reads and writes
    memory       XLA's: arguments, results, temporaries and code, as it plans them.
                 hlow's: the most that its pool holds while it compiles and runs, trials of algorithms included
"""

import argparse
import gc
import json
import re
import statistics
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import race  # isort: skip (it sets variables that JAX and CUDA read as they start)

import jax
import kernels  # noqa: F401
import numpy as np
import programs  # noqa: F401
from registry import WORKLOADS, Data

import hlow
from hlow.backends.gpu.backend import BACKEND
from hlow.backends.gpu.cuda.api import bindings, call
from hlow.backends.gpu.runtime.driver import DeviceMemory

COPIED_BYTES, COPIES = 1 << 30, 20
GRAIN = 1 << 16  # bytes of difference that only the rounding of allocations makes
MEMORY_BOUND = re.compile("(loop|reduce|transpose)/(?!transcendental|random)")


@dataclass(frozen=True)
class Row:
    name: str
    run: float
    first: float
    copy: float
    xla_bytes: int
    hlow_bytes: int

    def __str__(self):
        ratios = f"{self.run:.2f}x | {self.first:.1f}x | {self.copy:.0%}"
        return f"| {self.name} | {ratios} | {self.xla_bytes / 1e6:.1f} | {self.hlow_bytes / 1e6:.1f} |"


def copy_bandwidth(driver):
    with driver.current():
        source, destination, rounds = DeviceMemory(driver, COPIED_BYTES), DeviceMemory(driver, COPIED_BYTES), []
        driver.upload(source.address, np.random.default_rng(0).integers(256, size=COPIED_BYTES, dtype=np.uint8))
        for _ in range(3):
            driver.wait()
            start = time.perf_counter()
            for _ in range(COPIES):
                driver.copy(destination.address, source.address, COPIED_BYTES)
            driver.wait()
            rounds.append(time.perf_counter() - start)
    return 2 * COPIED_BYTES * COPIES / min(rounds)


def xla_bytes(function, arguments):
    plan = jax.jit(function).lower(*arguments).compile().memory_analysis()
    arrays = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return arrays + plan.temp_size_in_bytes + plan.generated_code_size_in_bytes


def hlow_bytes(driver, function, arguments):
    attributes = bindings().CUmemPool_attribute
    now, most = attributes.CU_MEMPOOL_ATTR_USED_MEM_CURRENT, attributes.CU_MEMPOOL_ATTR_USED_MEM_HIGH
    jax.clear_caches()
    gc.collect()
    with driver.current():
        driver.wait()
        before = int(call("cuMemPoolGetAttribute", driver.pool, now))
        call("cuMemPoolSetAttribute", driver.pool, most, bindings().cuuint64_t(0))
        hlow.compile(hlow.lower(jax.jit(function, keep_unused=True), *arguments), "cuda")(*jax.tree.leaves(arguments))
        driver.wait()
        return int(call("cuMemPoolGetAttribute", driver.pool, most)) - before


def measured(name, driver, bandwidth):
    result = race.race(name, race.hlow, "cuda", None)
    (their_run, our_run), (their_first, our_first) = result.run, result.first
    function, *arguments = WORKLOADS[name](Data(True, None))
    memory = xla_bytes(function, arguments), hlow_bytes(driver, function, arguments)
    return Row(name, their_run / our_run, their_first / our_first, result.nbytes / our_run / bandwidth, *memory)


def verdicts(rows, failed):
    """Each target, and what misses it."""
    run, first = (statistics.geometric_mean(getattr(x, name) for x in rows) for name in ("run", "first"))
    bound = [x for x in rows if MEMORY_BOUND.match(x.name)]
    return {
        "every workload gives XLA's result": failed,
        f"run, geometric mean {run:.2f}x, is 1.1x or more": ["the mean"] * (run < 1.1),
        "no run is under 0.7x": [x.name for x in rows if x.run < 0.7],
        "what memory bounds is at 85% of a copy or more": [x.name for x in bound if x.copy < 0.85],
        f"first call, geometric mean {first:.1f}x, is 3x or more": ["the mean"] * (first < 3),
        "device memory is no more than XLA's": [x.name for x in rows if x.hlow_bytes > x.xla_bytes + GRAIN],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--match", default="", help="only workloads whose group/name matches")
    parser.add_argument("--json", type=Path, metavar="FILE", help="written again after each workload")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    driver = BACKEND.driver_of("cuda:0")
    for side in (race.xla, race.hlow):  # start-up is not compile time
        race.wait(side(lambda x: x - 2, [np.ones(3, np.float32)], "cuda")())
    bandwidth, rows, failed = copy_bandwidth(driver), [], []
    print(f"{jax.devices('cuda')[0].device_kind}, jax {jax.__version__}: a copy moves {bandwidth / 1e9:.0f} GB/s\n")
    print("| Workload | run | first | copy | XLA MB | hlow MB |\n| --- | --- | --- | --- | --- | --- |")
    for name in filter(re.compile(options.match).search, WORKLOADS):
        try:
            rows.append(measured(name, driver, bandwidth))
            print(rows[-1], flush=True)
        except Exception as error:
            failed.append(name)
            print(f"| {name} | FAIL {type(error).__name__}: {' '.join(str(error).split())[:300]} |", flush=True)
        if options.json:
            options.json.write_text(json.dumps([asdict(x) for x in rows], indent=1))
    if not rows:
        return "no workload ran"
    found = verdicts(rows, failed)
    print(*[f"\n{'MISSED' if misses else 'holds'}: {target}  {' '.join(misses)}" for target, misses in found.items()])
    return int(any(found.values()))


if __name__ == "__main__":
    sys.exit(main())
