#!/usr/bin/env python3
"""Sweep the GPU's launch sizes and thresholds on a device, and print the best.

    gpu_tuning.py [--device cuda] [--match REGEX] [--shrink N]

Each field of `Tuning` in turn is tried at a few values, on workloads that it bears on. A value is kept if the geometric
mean of their times is more than 2% better, and their results agree. The last line goes in backends/gpu/tuning.py.
On cuda-sim the times mean nothing; `--shrink` makes the workloads small enough for it.
"""

from __future__ import annotations

import argparse
import dataclasses
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import kernels  # noqa: F401
import numpy as np
import programs  # noqa: F401
import race
from registry import WORKLOADS, Data, workload

import hlow
from hlow.backends.gpu.backend import BACKEND
from hlow.backends.gpu.tuning import Tuning

LEAST_GAIN = 1.02
ROUNDS, ROUND_SECONDS = 3, 0.01
SAMPLE = 10_000  # elements of each result that are compared

# For each field: the values to try, and the workloads to time.
SWEEPS = {
    "threads": ([128, 256, 512], ["stream", "bias_gelu", "rows", "softmax", "square_add"]),
    "waves": ([1, 4, 16, 64], ["stream", "transcendental", "layer_norm", "square_add", "embedding"]),
    "access_bytes": ([8, 16], ["stream", "rows", "heat_stencil"]),
    "lane_budget": ([300, 600, 1200], ["random_normal", "transcendental"]),
    "busy_threads": ([32, 128, 512], ["langevin_sampler", "lstm_gradient"]),
    "split_share": ([8, 32, 128], ["langevin_sampler", "mlp_gradient"]),
    "split_waves": ([1, 2, 4], ["columns", "batch_statistics", "vector_matrix"]),
    "column_threads": ([256, 512, 1024], ["columns", "batch_statistics"]),
    "pipeline_runs": ([2, 4, 8, 16], ["softmax", "layer_norm", "argmax"]),
    "lone_row": ([1 << 12, 1 << 14, 1 << 16], ["few_long_rows"]),
    "scan_chunks": ([256, 1024, 4096], ["long_cumsum"]),
    "transpose_side": ([32, 64], ["square_add", "channels_last"]),
    "gemm_tile": ([32, 64], ["integer_dot"]),
    "sort_tile": ([1024, 2048, 4096], ["middling_sort"]),
    "sort_threads": ([128, 256, 512, 1024], ["argsort_rows", "middling_sort"]),
    "radix_length": ([1 << 12, 1 << 14, 1 << 16], ["middling_sort"]),
    "radix_words": ([8, 12, 16, 24], ["long", "repeatable_segment_sum"]),
    "radix_blocks": ([256, 512, 1024], ["long", "repeatable_segment_sum"]),
    "top_k_tile": ([128, 256, 512, 1024], ["top_k"]),
    "scatter_batch": ([1, 2, 4, 8], ["segment_sum", "histogram"]),
    "bin_bytes": ([8 << 10, 32 << 10], ["wide_histogram"]),
    "bin_updates": ([4, 16, 64], ["wide_histogram"]),
    "persistent_items": ([256, 1024, 4096], ["middling_loop"]),
    "persistent_bytes": ([0, 8 << 10, 32 << 10], ["kalman_filter", "edit_distance", "middling_loop"]),
}
OPTIONS = {"repeatable_segment_sum": {"deterministic": True}}


@workload("threshold")
def few_long_rows(d):
    return jax.nn.softmax, d.normal(d.size(64), d.size(8000))


@workload("threshold")
def long_cumsum(d):
    return jnp.cumsum, d.normal(d.size(1 << 20, 1 << 26))


@workload("threshold")
def integer_dot(d):
    n = d.size(256, 2048)
    return jnp.matmul, d.integers(9, n, n), d.integers(9, n, n)


@workload("threshold")
def middling_sort(d):
    return jnp.sort, d.normal(d.size(256), d.size(8192))


@workload("threshold")
def repeatable_segment_sum(d):
    return WORKLOADS["index/segment_sum"](d)


@workload("threshold")
def wide_histogram(d):
    bins = d.size(4096)
    return lambda i: jnp.zeros(bins, np.int32).at[i].add(1), d.integers(bins, d.size(1 << 20, 1 << 24))


@workload("threshold")
def middling_loop(d):
    def trip(_, x):
        return 0.5 * x + 0.25 * jnp.roll(x, 1) + 1

    return lambda x: jax.lax.fori_loop(0, 200, trip, x), d.normal(d.size(2000))


class Shrunk(Data):
    def __init__(self, divisor: int) -> None:
        super().__init__(gpu=False, jitter=None)
        self.divisor = divisor

    def size(self, cpu: int, gpu: int | None = None) -> int:
        return max(cpu // self.divisor, min(cpu, 32))


def lowered(name: str, data: Data) -> tuple[hlow.Module, list[np.ndarray]]:
    (build,) = (build for full_name, build in WORKLOADS.items() if full_name.endswith(f"/{name}"))
    with jax.enable_x64():
        function, *arguments = build(data)
        return hlow.lower(function, *arguments), jax.tree.leaves(arguments)


class Bench:
    """Times workloads on one device. The first results of each are what later ones must agree with."""

    def __init__(self, device: str, data: Data) -> None:
        self.device, self.data = device, data
        self.programs: dict[str, tuple[hlow.Module, list[Any]]] = {}
        self.wanted: dict[str, list[np.ndarray]] = {}

    def compiled(self, name: str, tuning: Tuning) -> Callable[[], Any]:
        if name not in self.programs:
            module, arguments = lowered(name, self.data)
            self.programs[name] = module, [hlow.device_put(x, self.device) for x in arguments]
        (module, arguments), driver = self.programs[name], BACKEND.driver_of(self.device)
        target, driver.target = driver.target, dataclasses.replace(driver.target, tuning=tuning)
        try:
            run = hlow.compile(module, self.device, cache=False, **OPTIONS.get(name, {}))
        finally:
            driver.target = target
        return lambda: run(*arguments)

    def seconds(self, name: str, tuning: Tuning) -> float:
        call = self.compiled(name, tuning)
        sample = [np.asarray(x).ravel()[:: 1 + x.size // SAMPLE].copy() for x in call()]
        race.check(sample, self.wanted.setdefault(name, sample), self.device)
        count = 1 + int(ROUND_SECONDS / race.seconds_per_call(call, 2, self.device))
        return min(race.seconds_per_call(call, count, self.device) for _ in range(ROUNDS))


def sweep(seconds: Callable[[str, Tuning], float], fields: Sequence[str]) -> Tuning:
    best = Tuning()
    for field in fields:
        (values, names), start = SWEEPS[field], getattr(best, field)
        print(f"\n{field:16}" + "".join(f"{name + ' ms':>27}" for name in names))
        means = {}
        for value in dict.fromkeys([start, *values]):
            try:
                times = [seconds(name, dataclasses.replace(best, **{field: value})) for name in names]
            except (hlow.HlowError, ValueError) as error:
                print(f"{value:16}  FAIL {' '.join(str(error).split())[:200]}", flush=True)
                continue
            means[value] = statistics.geometric_mean(times) * (1 if value == start else LEAST_GAIN)
            print(f"{value:16}" + "".join(f"{time * 1e3:27.4f}" for time in times), flush=True)
        if start in means:  # else there are no results to trust the others by
            best = dataclasses.replace(best, **{field: min(means, key=means.get)})
    return best


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda:0", help="cuda:0, cuda:1, ... or cuda-sim")
    parser.add_argument("--match", default="", help="only the fields whose names match")
    parser.add_argument("--shrink", type=int, metavar="N", help="use the CPU's sizes, divided by N")
    args = parser.parse_args(arguments)
    device = "cuda:0" if args.device == "cuda" else args.device
    fields = [field for field in SWEEPS if re.search(args.match, field)]
    if not fields:
        parser.error("no field matches")
    if device not in hlow.devices() or not device.startswith("cuda"):
        parser.error(f"this machine has no GPU called {device}")
    bench = Bench(device, Shrunk(args.shrink) if args.shrink else Data(gpu=True, jitter=None))
    print(f"\n{sweep(bench.seconds, fields)}")


if __name__ == "__main__":
    main()
