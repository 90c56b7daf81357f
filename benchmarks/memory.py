"""Scratch memory on every workload of the race, beside XLA's; and what a large N-body run really takes.

python benchmarks/memory.py
"""

import resource
import statistics
import sys

import jax
import kernels  # noqa: F401
import numpy as np
import programs
from registry import WORKLOADS, Data
from targets import exit_status, hold

import hlow
from hlow.backends.compilation import Compilation
from hlow.backends.cpu.backend import BACKEND
from hlow.options import Options
from hlow.runtime.host import Host
from hlow.system.resources import usable_threads

PAGE = 4096  # added to both sides, so that a program with no scratch has a ratio


def scratch_bytes(module):
    """The arena, and each thread's own tiles."""
    program = BACKEND.generate(Compilation(module, Options(), Host("cpu"))).program
    return program.scratch_bytes, usable_threads() * program.local_bytes


def n_body(count):
    forces, data = programs.n_body(Data(False, None))[0], Data(False, None)
    arguments = data.normal(count, 3), data.uniform(count)
    module = hlow.lower(forces, *arguments)
    run = hlow.compile(module)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert np.isfinite(run(*arguments)[0]).all()
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    planned, used = sum(scratch_bytes(module)) / 1e6, grown / 1e3
    hold(max(planned, used) < 50, f"N-body at {count}: {planned:.2f} MB planned, peak RSS up {used:.1f} MB")


def main():
    n_body(30_000)
    jax.config.update("jax_enable_x64", True)
    print(f"{'':32}{'XLA kB':>10}{'arena kB':>10}{'tiles kB':>10}")
    ratios = []
    for name, workload in WORKLOADS.items():
        function, *arguments = workload(Data(False, None))
        theirs = jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
        arena, tiles = scratch_bytes(hlow.lower(function, *arguments))
        ratios.append([(ours + PAGE) / (theirs + PAGE) for ours in (arena, arena + tiles)])
        print(f"{name:32}{theirs / 1e3:10.0f}{arena / 1e3:10.0f}{tiles / 1e3:10.0f}")
    arena, both = map(statistics.geometric_mean, zip(*ratios))
    hold(both <= 1, f"hlow over XLA, geometric mean: {arena:.2f} for the arena, {both:.2f} with the tiles")


if __name__ == "__main__":
    main()
    sys.exit(exit_status())
