"""Programs at and beyond hlow's limits, at full size. Each gets a verdict; the exit status is 1 if any fails.

python benchmarks/large_programs.py [refusals] [growth] [constants] [indices] [--match TEXT]

Times are processor times, and each case has a process of its own. The constants and indices need 16 GB of memory.
"""

import argparse
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ |= {"HLOW_CACHE": "off", "OPENBLAS_NUM_THREADS": "1"}  # its buffers for each thread count towards the cap

import numpy as np

import hlow

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import huge_arrays, large_programs, over_limits

ADDRESS_SPACE = 2 << 30
GROWTH = 8
MOST_SLOWDOWN = 2.5  # for each op, at eight times the size; quadratic time gives 8
NOISE = 0.3  # seconds
CONSTANT_DIMS = (125_000, 1000)  # of s32: 500 MB
MOST_CONSTANT_SECONDS = 60

SIZES = dict.fromkeys([*large_programs.LONG, *large_programs.DIAMONDS], 16_000)
SIZES |= dict.fromkeys(large_programs.WIDE, 10_000)
SIZES |= dict.fromkeys([large_programs.elementwise, large_programs.mixed], 100_000)


class Clock:
    def __init__(self):
        self.seconds = {}

    def __call__(self, stage, function, *arguments):
        start = time.process_time()
        result = function(*arguments)
        self.seconds[stage] = time.process_time() - start
        return result

    def __str__(self):
        return ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in self.seconds.items())


def refusal(name):
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    (limit, make), start = over_limits.PROGRAMS[name], time.process_time()
    try:
        hlow.compile(make())
    except hlow.UnsupportedError as error:
        seconds = time.process_time() - start
        return seconds < 1 and bool(re.search(limit, error.message)), f"{seconds:.2f} s: {error.message[-70:]}"
    return False, "it compiled"


def every_stage(make, size):
    clock = Clock()
    module = clock("parse", hlow.parse, clock("print", str, clock("build", make, size)))
    arguments = large_programs.arguments_for(module)
    wanted = clock("interpreter", lambda: hlow.compile(module, "interpreter")(*arguments))
    got = clock("cpu", lambda: hlow.compile(module, "cpu")(*arguments))
    clock("cuda-sim", hlow.compile, module, "cuda-sim")
    return all(map(np.array_equal, got, wanted)), clock


def growth(name):
    make = getattr(large_programs, name)
    every_stage(make, 60)  # the first compile imports the compiler
    (_, small), (is_right, large) = (every_stage(make, size) for size in (SIZES[make] // GROWTH, SIZES[make]))
    slowdowns = {stage: (seconds - NOISE) / GROWTH / small.seconds[stage] for stage, seconds in large.seconds.items()}
    worst = max(slowdowns, key=slowdowns.get)
    report = f"size {SIZES[make]:,}: {large}; most slowdown {slowdowns[worst]:.1f} ({worst})"
    return is_right and slowdowns[worst] <= MOST_SLOWDOWN, report + "; wrong results" * (not is_right)


def write_constant(path, weights, *, as_bytecode):
    array = f"tensor<{'x'.join(map(str, weights.shape))}xi32>"
    text = f"""func.func @main(%x: {array}) -> {array} {{
        %c = stablehlo.constant dense<"0x{weights.tobytes().hex()}"> : {array}
        %y = stablehlo.add %x, %c : {array}
        return %y : {array} }}"""
    if as_bytecode:
        from jaxlib.mlir.dialects import stablehlo

        path.write_bytes(stablehlo.serialize_portable_artifact_str(text, stablehlo.get_current_version()))
    else:
        path.write_text(text)


def constant(form):
    clock, weights = Clock(), np.arange(np.prod(CONSTANT_DIMS), dtype=np.int32).reshape(CONSTANT_DIMS)
    if form == "jax":
        module = clock("lower", hlow.lower, lambda x: x + weights, weights)
        is_right = np.array_equal(clock("jit", hlow.jit(lambda x: x + weights), weights), 2 * weights)
    else:
        with tempfile.TemporaryDirectory() as folder:
            write_constant(Path(folder, "program"), weights, as_bytecode=form == "bytecode")
            module, is_right = clock("load", hlow.load, Path(folder, "program")), True
    for device in ("cpu", "interpreter"):
        is_right &= np.array_equal(clock(device, hlow.compile, module, device)(weights)[0], 2 * weights)
    clock("cuda-sim", hlow.compile, module, "cuda-sim")
    return is_right and sum(clock.seconds.values()) < MOST_CONSTANT_SECONDS, str(clock)


def index(name):
    case = huge_arrays.CASES[name]
    x = huge_arrays.argument().reshape(case.dims) if case.dims else np.uint8(0)
    (result,) = hlow.compile(case.module(), "cpu")(x, *case.others)
    return case.is_right(result), f"{result.dtype}{list(result.shape)}"


PARTS = {
    "refusals": (refusal, list(over_limits.PROGRAMS)),
    "growth": (growth, [make.__name__ for make in SIZES]),
    "constants": (constant, ["hex", "bytecode", "jax"]),
    "indices": (index, list(huge_arrays.CASES)),
}


def verdict(check, name):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(check, name).result()
        except Exception as error:  # the process may even have crashed
            return False, f"{error!r:.200}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--match", default="", help="run only the cases whose names hold this")
    options, failures = parser.parse_args(), 0
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part named {', '.join(unknown)}")
    for part in options.parts:
        check, names = PARTS[part]
        for name in (name for name in names if options.match in name):
            passes, report = verdict(check, name)
            failures += not passes
            print(f"{'pass' if passes else 'FAIL'}  {part:<9} {name:<31} {report}", flush=True)
    print(f"{failures} failed" if failures else "all passed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
