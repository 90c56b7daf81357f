#!/usr/bin/env python3
"""Speed-ups on many cores: predicted from each workload's measured tasks, or measured where there are the cores.

    cores.py [--threads 8 32 128] [--match REGEX] [--sizes gpu|cpu] [--check]
    cores.py --measure [--threads 4 16] [--seconds 50]

To predict, it compiles the program for so many threads, and runs it on one with a clock around every task. Then it
plays the thread pool's schedule on those times. Each fork and join costs what it measures on two threads, for each
doubling of the threads. It assumes that a task takes as long on a full machine as on an empty one: so it knows nothing
of shared memory bandwidth, caches or clock speeds.

    work         the time of the program that is compiled for one thread
    parallelism  that, over the span: the time with a thread for every task, and free barriers
    barriers     the forks and joins of one call

`--check` also predicts and measures the speed-up on two threads. Its `crowding` is what the prediction leaves out: how
much longer the one-thread program takes while another processor runs it too. `--measure` only measures.
"""

import argparse
import ctypes
import heapq
import importlib
import math
import os
import re
import statistics
import sys
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from registry import WORKLOADS, Data
from targets import exit_status, hold

import hlow
from hlow.backends.cpu import tuning
from hlow.backends.cpu.runtime.abi import Slot
from hlow.backends.cpu.runtime.context import ProgramSettings
from hlow.backends.cpu.runtime.entry import EntryPoint
from hlow.backends.cpu.runtime.thread_pool import now, parallel_for, running
from hlow.driver import Build, Input
from hlow.llvm.runtime_functions import WORD, address_in, address_of
from hlow.llvm.structs import Field, Struct
from hlow.options import Options
from hlow.runtime.host import Host
from hlow.system.resources import usable_threads

TARGET_THREADS, TARGET_EFFICIENCY = 32, 0.7
MOST_ERROR = 0.15  # of a prediction for two threads
WAKE_SECONDS = 50e-6  # of a sleeping worker
ENOUGH_SECONDS = 0.3  # of repeats, for the best of them
LONG_SECONDS = 8  # of a run that is not repeated
FORKS = 500
LOG = np.empty(1 << 25, np.int64)  # for each job: its count of tasks, the time at its start, and at each task's end


class Recorder(Struct):
    length = Field()
    depth = Field()


RECORDER = Recorder.forever()
TWO_THREADS = ProgramSettings.forever(threads=2, processors=2)


def recording_for(k, context, task, arguments, count):
    """It stands in for the pool's `parallel_for`.

    The clock is the wall's. A thread's own takes a system call, which would prefetch the next task's memory for free.
    """
    recorder = RECORDER.seen_by(k)

    def note(word):
        with k.when(recorder.depth.eq(1)):
            k.store(k.min(recorder.length, LOG.size - 1) * WORD + address_in(LOG), word())
            recorder.length += 1

    recorder.depth += 1
    note(lambda: count)
    note(lambda: k.call(now))
    with k.loop(0, count) as number:
        k.call(task, arguments, number, k.load(context + Slot.LOCAL * WORD))
        note(lambda: k.call(now))
    recorder.depth -= 1


class Trace(NamedTuple):
    """In seconds: the tasks of each job; and the serial time before each job, and after the last."""

    jobs: list[np.ndarray]
    gaps: np.ndarray

    @property
    def work(self):
        return self.gaps.sum() + sum(job.sum() for job in self.jobs)

    @property
    def span(self):
        return self.gaps.sum() + sum(job.max() for job in self.jobs)

    def predict(self, threads, barrier):
        total = self.gaps.sum()
        for gap, job in zip(self.gaps, self.jobs):
            seats = min(threads, len(job))
            sleeps = gap > tuning.SPIN_NANOSECONDS / 1e9
            late = WAKE_SECONDS * math.ceil(math.log(seats, tuning.WAKE_FAN_OUT)) if sleeps else 0
            total += makespan(job.tolist(), seats, late) + barrier * math.log2(seats)
        return total


def makespan(tasks, seats, late):
    """Each thread takes from the front of its own range, and then from the back of the next. Workers start `late`."""
    edges = [len(tasks) * seat // seats for seat in range(seats + 1)]
    ranges = [tasks[edges[seat] : edges[seat + 1]][::-1] for seat in range(seats)]
    threads, end = [(late if seat else 0.0, seat, seat) for seat in range(seats)], 0.0
    for _ in tasks:
        now, seat, victim = threads[0]
        while not ranges[victim]:
            victim = (victim + 1) % seats
        now += ranges[victim].pop(-1 if victim == seat else 0)
        heapq.heapreplace(threads, (now, seat, victim))
        end = max(end, now)
    return end


class Workload:
    def __init__(self, function, *arguments):
        self.module = hlow.lower(function, *arguments)
        self.arguments = [aligned(np.asarray(x)) for x in jax.tree.leaves(arguments)]

    def compiled(self, threads, *, records=False):
        options, host = Options(threads=threads), Host("cpu")
        image = Build(Input.of(self.module), options, host).cpu_image()
        program = image.linked(options, host)
        if records:
            slot = ctypes.c_int64.from_address(program.settings.context + Slot.PARALLEL_FOR * WORD)
            slot.value = address_of(recording_for)
        run = EntryPoint(program, image.inputs, image.outputs, {}).trusting()
        return lambda: run(*self.arguments)

    def seconds(self, threads):
        call = self.compiled(threads)
        return min(repeated(lambda: timeit.timeit(call, number=1)))

    def crowding(self):
        call = self.compiled(1)

        def typical():
            return statistics.median(repeated(lambda: timeit.timeit(call, number=1)))

        alone = typical()
        with ThreadPoolExecutor(1) as other:
            beside = other.submit(typical)
            return min(typical(), beside.result()) / alone

    def trace(self, threads, tick):
        """Each time is the least of several runs."""
        call = self.compiled(threads, records=True)
        traces = repeated(lambda: recorded(call, tick))
        jobs = [np.min(times, axis=0) for times in zip(*(trace.jobs for trace in traces), strict=True)]
        return Trace(jobs, np.min([trace.gaps for trace in traces], axis=0))


def aligned(x):
    """As JAX's arrays are."""
    memory = np.empty(x.nbytes + 64, np.uint8)
    copy = memory[-address_in(memory) % 64 :][: x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def repeated(measure):
    """At least thrice, since page faults and interrupts spoil some times; but they are nothing beside a long run."""
    start, results = time.perf_counter(), [measure()]
    while time.perf_counter() - start < (LONG_SECONDS if len(results) < 3 else ENOUGH_SECONDS):
        results.append(measure())
    return results


def recorded(call, tick):
    """`tick` is the nanoseconds that reading the clock takes."""
    RECORDER.length, last = 0, time.clock_gettime_ns(time.CLOCK_MONOTONIC)
    call()
    end, position, jobs, gaps = time.clock_gettime_ns(time.CLOCK_MONOTONIC), 0, [], []
    if RECORDER.length >= LOG.size:
        sys.exit("too many tasks to record")
    while position < RECORDER.length:
        times = LOG[position + 1 :][: LOG[position] + 1]
        jobs.append(np.maximum(np.diff(times) - tick, 0) / 1e9)
        gaps.append(times[0] - last)
        position, last = position + 1 + len(times), times[-1]
    return Trace(jobs, np.maximum(np.array([*gaps, end - last]) - tick, 0) / 1e9)


def forking(share, length, tasks):
    """A function that makes FORKS jobs on two threads, each of so many tasks that are loops of this length."""
    return lambda: ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(address_of(fork_often))(
        address_of(share), length, tasks
    )


def fork_often(k, share, length, tasks):
    settings = TWO_THREADS.seen_by(k)
    k.store(settings.context + Slot.PROGRAM * WORD, settings.address)
    with running(k, settings), k.loop(0, FORKS):
        k.call(share, settings.context, k.address_of(idle), length, tasks)


def idle(k, length, number, local):
    own = k.stack(1)
    with k.loop(0, length):
        k.load(own, atomic=True)


def barrier_seconds():
    """What a fork and a join add to two tasks on two threads. The system may be slow to give each a processor."""
    alone, shared = (forking(parallel_for, 2000, tasks) for tasks in (1, 2))
    for _ in range(20):
        one, two = (min(repeated(lambda call=call: timeit.timeit(call, number=1))) for call in (alone, shared))
        if one < two < 1.5 * one:
            return (two - one) / FORKS
    sys.exit("two threads never ran at once: use a quiet machine, or give --barrier")


def predict(workloads, counts, checks, barrier):
    tick = np.median(recorded(forking(recording_for, 0, 8), 0).jobs) * 1e9
    print(f"A fork and a join on two threads take {barrier * 1e6:.2f} us. Speed-ups are predictions, unless marked.")
    head = "".join(f"{f'at {n}':>9}" for n in counts) + f"{'at 2':>9}{'measured':>10}{'crowding':>10}" * checks
    print(f"{'':30}{'work ms':>10}{'parallelism':>13}{'barriers':>10}{head}")
    efficiencies, errors = {}, {}
    for name, workload in workloads:
        work = workload.trace(1, tick).work
        traces = {n: workload.trace(n, tick) for n in [*counts, *[2] * checks]}
        gains = {n: work / trace.predict(n, barrier) for n, trace in traces.items()}
        widest, cells = traces[max(counts)], "".join(f"{gain:8.2f}x" for gain in gains.values())
        if checks:
            one, two = np.min([[workload.seconds(1), workload.seconds(2)] for _ in range(2)], axis=0)
            measured = one / two
            errors[name], cells = abs(gains[2] / measured - 1), f"{cells}{measured:9.2f}x{workload.crowding():9.2f}x"
        print(f"{name:30}{work * 1e3:10.2f}{work / widest.span:13.0f}{len(widest.jobs):10}{cells}", flush=True)
        if TARGET_THREADS in gains:
            efficiencies[name] = gains[TARGET_THREADS] / TARGET_THREADS
    for name, efficiency in efficiencies.items():
        hold(efficiency >= TARGET_EFFICIENCY, f"{name}: a predicted efficiency of {efficiency:.0%} at {TARGET_THREADS}")
    if errors:
        error = statistics.median(errors.values())
        hold(error <= MOST_ERROR, f"predictions at 2 are off by {error:.0%}; at worst, {max(errors.values()):.0%}")


def measure(workloads, counts, seconds):
    deadline = time.perf_counter() + seconds
    print(f"Measured, on {usable_threads()} processors.")
    print(f"{'':30}{'1 thread ms':>12}" + "".join(f"{f'at {n}':>9}" for n in counts))
    for name, workload in workloads:
        one = workload.seconds(1)
        print(f"{name:30}{one * 1e3:12.2f}" + "".join(f"{one / workload.seconds(n):8.2f}x" for n in counts), flush=True)
        if time.perf_counter() > deadline:
            print("Out of time: any later workloads are left out.")
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, nargs="+")
    parser.add_argument("--match", help="only workloads whose group/name matches")
    parser.add_argument("--sizes", choices=["gpu", "cpu"], default="gpu", help="the race's sizes for this device")
    parser.add_argument("--modules", nargs="+", default=["kernels", "programs", "members"])
    parser.add_argument("--barrier", type=float, metavar="MICROSECONDS", help="of a fork and a join on two threads")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--measure", action="store_true")
    parser.add_argument("--seconds", type=float, default=50, help="after which --measure starts no more workloads")
    args = parser.parse_args()

    os.environ["HLOW_CACHE"] = "off"
    jax.config.update("jax_enable_x64", True)
    for module in args.modules:
        importlib.import_module(module)
    # The whole transformers take half a minute on one thread.
    usual = "^ensemble/|^model/(?!transformer_(forward|gradient))" if args.measure else "^ensemble/|^model/"
    names = [name for name in WORKLOADS if re.search(args.match or usual, name)]
    if not names:
        parser.error("no workload matches")
    workloads = ((name, Workload(*WORKLOADS[name](Data(args.sizes == "gpu", None)))) for name in names)
    if args.measure:
        measure(workloads, args.threads or [usable_threads()], args.seconds)
    else:
        counts = [n for n in args.threads or [8, 32, 128] if n != 2 or not args.check]
        predict(workloads, counts, args.check, barrier_seconds() if args.barrier is None else args.barrier / 1e6)


if __name__ == "__main__":
    main()
    sys.exit(exit_status())
