#!/usr/bin/env python3
"""Hunt for cliffs: race seeded random JAX programs against XLA, each at a size and at ten times that size.

    cliff_hunt.py [--seed FIRST] [--count N] [--only SEED...] [--log FILE]
    cliff_hunt.py --show SEED [--scale 10]

A ratio is XLA's time over hlow's. Each program is timed for a few milliseconds; one that seems to be under 0.7x is
timed again for longer, and is a cliff if it still is. With `--log`, every result is appended to a file, and seeds that
are already there are not raced again. `--show` prints a seed's StableHLO, for `hlow profile`.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import jax
import race
from everyday_programs import program

CLIFF = 0.7
SCALES = 1, 10
BATCH = 10  # programs that are compiled, and then timed
SCREEN_SECONDS, CONFIRM_SECONDS, CONFIRM_ROUNDS = 0.003, 0.02, 4
REST_SECONDS = 0.002  # lets the other side's worker threads stop spinning


@dataclass
class Entrant:
    """A program at one size. Each list has XLA's, and then hlow's."""

    seed: int
    scale: int
    description: str
    calls: list[race.Call]
    compile_seconds: list[float]  # of processor time, with the first call


def compiled(seed: int, scale: int) -> Entrant:
    description, function, arguments = program(seed, scale)
    jax.jit(function).trace(*arguments)  # tracing is charged to neither side
    entrant = Entrant(seed, scale, description, [], [])
    for side in (race.xla, race.hlow):
        call = side(function, arguments, "cpu")
        start = time.process_time()
        race.wait(call())
        entrant.calls.append(call)
        entrant.compile_seconds.append(time.process_time() - start)
    return entrant


def quickest(call: race.Call, seconds: float) -> float:
    time.sleep(REST_SECONDS)
    times: list[float] = []
    while sum(times) < seconds or (len(times) < 2 and sum(times) < 10 * seconds):
        start = time.perf_counter()
        race.wait(call())
        times.append(time.perf_counter() - start)
    return min(times)


def timed(entrant: Entrant) -> dict:
    best = [quickest(call, SCREEN_SECONDS) for call in entrant.calls]
    if best[0] / best[1] < CLIFF + 0.1:
        for _ in range(CONFIRM_ROUNDS):
            best = [min(so_far, quickest(call, CONFIRM_SECONDS)) for so_far, call in zip(best, entrant.calls)]
    fields = {name: getattr(entrant, name) for name in ("seed", "scale", "description", "compile_seconds")}
    return fields | {"seconds": best, "ratio": best[0] / best[1]}


def time_all(entrants: Sequence[Entrant]) -> list[dict]:
    return [timed(entrant) for entrant in entrants]


def row(result: dict) -> str:
    theirs, ours = (1e3 * x for x in result["seconds"])
    times = f"{theirs:9.3f}{ours:9.3f} ms{result['ratio']:7.2f}x"
    return f"{result['seed']:6} x{result['scale']:<3}{times}  {result['description']}"


def summary(results: Sequence[dict]) -> str:
    cliffs = {x["seed"] for x in results if x["ratio"] < CLIFF}
    seeds = sorted({x["seed"] for x in results})
    clean = max((len(list(run)) for is_cliff, run in groupby(seeds, cliffs.__contains__) if not is_cliff), default=0)
    ratios = [x["ratio"] for x in results]
    compiling = statistics.geometric_mean(x["compile_seconds"][0] / x["compile_seconds"][1] for x in results)
    speeds = f"run {statistics.geometric_mean(ratios):.2f}x (worst {min(ratios):.2f}x), first call {compiling:.2f}x"
    return f"{len(seeds)} programs: {speeds}; {len(cliffs)} under {CLIFF}x; at most {clean} in a row with none"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="race these, and print every result")
    parser.add_argument("--log", type=Path, metavar="FILE")
    parser.add_argument("--show", type=int, metavar="SEED")
    parser.add_argument("--scale", type=int, default=1, help="of the program that is shown")
    args = parser.parse_args()

    jax.config.update("jax_enable_x64", True)
    if args.show is not None:
        _, function, arguments = program(args.show, args.scale)
        print(jax.jit(function).lower(*arguments).as_text())
        return 0
    seeds = args.only or range(args.seed, args.seed + args.count)
    logged = args.log.read_text().splitlines() if args.log and args.log.exists() else []
    results = [x for x in map(json.loads, logged) if x["seed"] in seeds]
    pending = sorted(set(seeds) - {x["seed"] for x in results})
    for first in range(0, len(pending), BATCH):
        new = time_all([compiled(seed, scale) for seed in pending[first : first + BATCH] for scale in SCALES])
        jax.clear_caches()
        results += new
        if args.log:
            with args.log.open("a") as log:
                log.writelines(json.dumps(x) + "\n" for x in new)
        for result in new:
            if args.only or result["ratio"] < CLIFF:
                print(row(result), flush=True)
    print(summary(results))
    return int(any(x["ratio"] < CLIFF for x in results))


if __name__ == "__main__":
    sys.exit(main())
