"""Compare compiled JAX programs with the interpreter, under random options.

    PYTHONPATH=tests python -m support.differ --count 20000 [--seed 0] [--jobs 1]

A seed fixes the program, its arguments, the device and the options. A program fails if it raises, crashes, is wrong
by more than docs/numerics.md allows, changes with the thread count, or takes code or time out of proportion to its
size. `--show SEED` prints one program, and if it fails, the smallest part of it that does.
"""

import argparse
import platform
import queue
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import jax
from support import fuzz, leeway
from support.jax_programs import random_function
from support.pipeline import compilation_of
from support.random_programs import Program
from support.workers import Isolated, outcome

import hlow
from hlow.ir import Module
from hlow.llvm.builder import Unit
from hlow.llvm.incremental import IncrementalUnit
from hlow.options import DOT_STRATEGIES

# The values that an option takes, in the share of programs that set it.
OPTIONS = {
    "threads": (1, [1, 2, 3, 8]),
    "deterministic": (0.3, [True]),
    "matmul_precision": (0.3, ["highest"]),
    "flush_subnormals": (0.08, [True]),
    "autotune": (0.1, [True]),
    "excess_precision": (0.1, [True]),
    "trap_nans": (0.06, [True]),
    "cpu": (0.1, ["x86-64", "x86-64-v2"] if platform.machine() == "x86_64" else ["generic"]),
    "dot_strategy": (0.4, DOT_STRATEGIES),
    "dot_tile_rows": (0.1, [1, 3, 4]),
    "dot_tile_vectors": (0.1, [1, 2, 3]),
    "dot_tile_depth": (0.1, [1, 5, 64]),
}
_SIMULATED = 0.12  # the share of programs that run on cuda-sim
_THREADED = 10_000  # elements; a program with no larger array runs on one thread whatever it is allowed

# What a program may take: so much, and so much more for each unit of its `size_of`.
LINES = {"cpu": (4000, 12), "cuda-sim": (8000, 30)}
SECONDS = 3, 0.01


class Case(NamedTuple):
    jaxpr: object
    program: Program
    device: str
    options: dict


def _traceable_function(choices):
    """JAX itself fails to differentiate one function in some thousands."""
    for is_last in (False, True):
        function, arguments = random_function(choices)
        jitted = jax.jit(function, keep_unused=True)
        try:
            jitted.trace(*arguments)
            break
        except TypeError:
            if is_last:
                raise
    return jitted, arguments


def case_of(seed):
    choices = random.Random(seed)
    device = "cuda-sim" if choices.random() < _SIMULATED else "cpu"
    options = {name: choices.choice(values) for name, (share, values) in OPTIONS.items() if choices.random() < share}
    with jax.enable_x64():
        jitted, arguments = _traceable_function(choices)
        program = Program(hlow.lower(jitted, *arguments), arguments)
        return Case(jitted.trace(*arguments).jaxpr, program, device, options)


def size_of(entry):
    """Its instructions and their operands, with a function counted as the simple ops that it is made of."""
    return sum(1 + len(x.operands) + x.op.row.cost + sum(map(size_of, x.callees)) for x in entry.nodes)


def compiled(module, device, **options):
    """The executable, and the lines of LLVM text that were written for it."""
    texts, text_of = [], Unit.text

    def recorded(unit):
        texts.append(text_of(unit))
        return texts[-1]

    with mock.patch.object(Unit, "text", recorded), mock.patch.object(IncrementalUnit, "text", recorded):
        run = hlow.compile(module, device, cache=False, **options)
    return run, max((text.count("\n") for text in texts), default=0)


def failure_of(program, device, options, timed=False):
    """What kind of failure this is, and its details; or None."""
    module, arguments = program
    entry = compilation_of(module).normal_form
    donated = [i for i, x in enumerate(arguments) if x.size % 3 == 1]  # by a rule that shrinking leaves alone
    start = time.process_time()
    run, lines = compiled(module, device, donate=donated, **options)
    seconds = time.process_time() - start
    size = size_of(compilation_of(module, **options).normal_form)
    given = [x.copy() for x in arguments]

    got = leeway.results_or_trap(run, *given)
    if any(x.tobytes() != arguments[i].tobytes() for i, x in enumerate(given) if i not in donated):
        return "overwritten", "an argument that was not donated"
    oracle = hlow.compile(module, "interpreter", trap_nans=options.get("trap_nans", False))
    wanted = leeway.results_or_trap(oracle, *arguments)
    tf32 = device != "cpu" and "matmul_precision" not in options
    if found := leeway.excess(got, wanted, entry, arguments, options.get("flush_subnormals", False), tf32):
        return "wrong", found
    if got and device == "cpu" and _may_use_threads(entry, options):
        alone = hlow.compile(module, device, cache=False, **options | {"threads": 1})(*arguments)
        if any(leeway.differs(x, y).any() for x, y in zip(got, alone)):
            return "threads", "one thread gives other bits"
    if lines > LINES[device][0] + LINES[device][1] * size:
        return "code", f"{lines} lines for a size of {size}"
    if timed and seconds > SECONDS[0] + SECONDS[1] * size:
        return "time", f"{seconds:.1f} s to compile a size of {size}"
    return None


def _may_use_threads(entry, options):
    """BLAS does not promise the same bits."""
    shapes = (shape for each in entry.call_graph() for x in each.nodes for shape in x.type.leaves())
    is_large = any(shape.size > _THREADED for shape in shapes)
    return is_large and options.get("threads") != 1 and options.get("dot_strategy") != "blas"


def failure_of_seed(seed, timed=False):
    return failure_of(*case_of(seed)[1:], timed)


def show(seed):
    jaxpr, program, device, options = case_of(seed)
    print(jaxpr, *map(repr, program.arguments), f"on {device} with {options}", sep="\n")
    worker = mock.Mock(failure=lambda part: outcome(failure_of, part, device, options))
    if failure := worker.failure(program):
        flat = Program(Module("main", compilation_of(program.module).normal_form), program.arguments)
        program, failure = fuzz.shrunk(flat, failure, worker)
        print("The smallest part that fails:", program.module, *map(repr, program.arguments), *failure, sep="\n")
    return int(bool(failure))


def search(seeds, jobs):
    """Each program runs in a worker process, so a crash or a hang fails only one."""
    idle, failed = queue.SimpleQueue(), 0
    for _ in range(jobs):
        idle.put(Isolated(failure_of_seed))

    def check(seed):
        worker = idle.get()
        failure = worker(seed, True)
        if seed % 1000 == 999:
            worker.close()  # JAX remembers every function that it traces
        idle.put(worker)
        return failure

    with ThreadPoolExecutor(jobs) as pool:
        for seed, failure in zip(seeds, pool.map(check, seeds)):
            if failure:
                failed += 1
                print(f"seed {seed}: {failure[0]}: {' '.join(failure[1].split())}", flush=True)
            if seed % 100 == 99 or seed == seeds[-1]:
                print(f"seeds {seeds[0]} to {seed}: {failed} failed", flush=True)
    return int(bool(failed))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first program's; each next one has the next")
    parser.add_argument("--jobs", type=int, default=1, help="how many programs to check at once")
    parser.add_argument("--show", type=int, metavar="SEED")
    args = parser.parse_args()
    return search(range(args.seed, args.seed + args.count), args.jobs) if args.show is None else show(args.show)


if __name__ == "__main__":
    sys.exit(main())
