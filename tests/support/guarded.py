"""Run random programs, and the cases of conformance packs, with guard pages and poisoned memory.

    PYTHONPATH=tests python -m support.guarded [PACK.zip ...] [--count 1000] [--seed 0] [--match REGEX] [--every N]

Every argument, result, constant and slice of scratch gets forbidden pages of its own. Each program runs with those at
the ends of its buffers and then at their starts, with other poison and its tasks in the other order, and must give the
bits of an ordinary compile on several threads. It then runs on random bytes, and again with wild indices.
"""

import argparse
import functools
import importlib
import random
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
from support.fences import Fenced, Fences
from support.fuzz import mismatch
from support.pipeline import compilation_of
from support.random_programs import random_program
from support.wild import has_indices, with_wild_indices
from support.workers import Isolated

import hlow
from hlow.frontends.text import parse_tests, split_tests
from hlow.interpreter import evaluate
from hlow.ir.trees import flatten

_MOST_TRIPS = 2000  # of while loops whose data has been tampered with


def run_both_ways(program, arguments, *, in_any_order=True, most_trips=None):
    """The results, which must not depend on where buffers lie, on what they held, or on the order of tasks."""
    first = program.run(arguments, Fences(at_end=True, poison=0xFF), most_trips=most_trips)
    second = program.run(arguments, Fences(at_end=False, poison=0x7B), backwards=in_any_order, most_trips=most_trips)
    assert bits_of(first) == bits_of(second), "a result depends on unwritten memory, or on the order of tasks"
    return first


def bits_of(arrays):
    return [x.tobytes() for x in arrays or ()]


def random_bytes_like(array, rng):
    return np.ndarray(array.shape, array.dtype, rng.bytes(array.nbytes))


def check_guarded(module, arguments, seed=0, *, is_exact=False):
    """Make every check, and give the results. An `is_exact` program has one right answer whatever its indices."""
    choices, rng = random.Random(seed), np.random.default_rng(seed)
    compilation = compilation_of(module)
    entry = compilation.normal_form
    dynamic = compilation.dynamic
    padded = dynamic.pad_arguments(arguments, [""] * len(arguments)) if dynamic else arguments
    donated = frozenset(i for i in range(len(arguments)) if not dynamic and choices.randrange(4) == 0)
    program = Fenced(entry, donated)
    results = run_both_ways(program, padded)
    results = dynamic.crop_results(results) if dynamic else results
    ordinary = hlow.compile(module, "cpu", donate=donated, threads=choices.choice([2, 3, 8]), cache=False)
    assert bits_of(ordinary(*map(np.copy, arguments))) == bits_of(results), "an ordinary compile gives other bits"

    for at_end in True, False:
        scrambled = [random_bytes_like(x, rng) for x in padded]
        program.run(scrambled, Fences(at_end=at_end, poison=0x80), most_trips=_MOST_TRIPS)
    if has_indices(entry):
        entry = with_wild_indices(entry, choices)
        got = run_both_ways(Fenced(entry, donated), padded, in_any_order=is_exact, most_trips=_MOST_TRIPS)
        if is_exact and (found := mismatch(got, flatten(evaluate(entry, padded)))):
            raise AssertionError(f"with wild indices, {found}")
    return results


def check_random_program(seed, **options):
    module, arguments = random_program(random.Random(seed), **options)
    results = check_guarded(module, arguments, seed, is_exact=True)
    assert not (found := mismatch(results, flatten(evaluate(module.entry, arguments)))), found


@functools.cache
def _opened(path):
    """A pack, and the module beside it that reads packs."""
    sys.path.append(str(path.parent))
    return zipfile.ZipFile(path), importlib.import_module("casepack")


def _names_in(path):
    """A pack's cases; or, if it has none, its files of StableHLO's tests."""
    pack, casepack = _opened(path)
    return casepack.names(pack) or [name for name in pack.namelist() if name.endswith(".mlir")]


def _check_spec_tests(text, name):
    """Their checks do nothing here, since the values are sometimes made wrong on purpose."""
    for target in "eq", "expect_eq", "expect_almost_eq", "expect_close":
        hlow.register_custom_call(f"check.{target}", lambda *_, **__: None, convention="buffers")
    for source, start in split_tests(text, name):
        for module in parse_tests(source, start):
            check_guarded(module, [])


def _check(path, name):
    if path is None:
        return check_random_program(name)
    pack, casepack = _opened(path)
    if name.endswith(".mlir"):
        return _check_spec_tests(pack.read(name).decode(), name)
    case = casepack.read(pack, name)
    results = check_guarded(hlow.parse(case.program), case.inputs, sum(name.encode()))
    for triple in zip(results, case.expected, case.tolerances, strict=True):
        assert not (found := casepack.mismatch(*triple)), found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("packs", nargs="*", type=Path)
    parser.add_argument("--count", type=int, default=0, help="of random programs")
    parser.add_argument("--seed", type=int, default=0, help="the first program's; each next one has the next")
    parser.add_argument("--match", default="", help="only cases whose name matches")
    parser.add_argument("--every", type=int, default=1, help="only every Nth case")
    args = parser.parse_args()
    cases = [(path, name) for path in args.packs for name in _names_in(path)]
    jobs = [(path, name) for path, name in cases if re.search(args.match, name)][:: args.every]
    jobs += [(None, seed) for seed in range(args.seed, args.seed + args.count)]
    if not jobs:
        parser.error("there is nothing to run: name a pack, or give a count")

    check, failures = Isolated(_check), 0
    for done, (path, name) in enumerate(jobs, 1):
        if failure := check(path, name):
            failures += 1
            print(f"{path.stem if path else 'seed'} {name}: {failure[0]}: {' '.join(failure[1].split())}", flush=True)
        if done % 500 == 0 or done == len(jobs):
            print(f"{done - failures} passed, {failures} failed", flush=True)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
