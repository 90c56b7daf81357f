"""Run tests of JAX or of a library, and count the outcomes. A crash costs one test, and a stopped run can be resumed.

    JAX_PLATFORMS=hlow python tools/jax_suite.py hlow.jsonl ../jax/tests/*_test.py --seconds 20
    JAX_PLATFORMS=cpu  python tools/jax_suite.py xla.jsonl  ../jax/tests/*_test.py --failed-in hlow.jsonl

The log has a line for each test. Tests that it already holds are not run again. With `--seconds`, a file's tests run in
a fixed shuffled order, one case of every test function before a second of any, so that those that fit are a sample.
A folder in place of a file is one sample, taken in one process.
"""

import argparse
import importlib
import json
import math
import multiprocessing
import signal
import sys
import time
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import pytest

OUTCOMES = "passed", "failed", "crashed", "skipped", "too long", "left out"
FAILURES = "failed", "crashed"
HANG_SECONDS = 400
PRELOADED = "jax._src.test_util", "scipy.stats", "hlow.api", "hlow.backends.cpu.backend"  # none starts a back end


def read(log):
    """The last record of each test."""
    records = map(json.loads, log.read_text().splitlines()) if log.exists() else ()
    return {record["test"]: record for record in records}


def file_of(test):
    return Path(test.partition("::")[0]).name


def is_in(test, path):
    return path.name in Path(test.partition("::")[0]).parts


def failures(log):
    return {test for test, record in read(log).items() if record["outcome"] in FAILURES}


def shuffled(items):
    cases, turns = Counter(), {}
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        function = item.location[:2]
        cases[function] += 1
        turns[item] = cases[function]
    return sorted(turns, key=turns.get)


class Recorder:
    """The pytest plug-in that chooses one file's tests and logs them."""

    def __init__(self, path, options):
        self.options = options
        records = {test: record for test, record in read(options.log).items() if is_in(test, path)}
        self.known = set(records)
        self.done = {test for test, record in records.items() if record["outcome"] != "left out"}
        self.seconds = sum(record.get("seconds", 0) for record in records.values())

    def write(self, tests, outcome, **details):
        with self.options.log.open("a") as log:
            log.writelines(json.dumps({"test": test, "outcome": outcome, **details}) + "\n" for test in tests)

    def pytest_collectreport(self, report):
        if not report.passed and report.nodeid not in self.done:
            self.write([report.nodeid], report.outcome, why=report.longreprtext)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        if self.options.failed_in:
            wanted = failures(self.options.failed_in)
            items[:] = [item for item in items if item.nodeid in wanted]
        ordered = shuffled(items) if self.options.seconds < math.inf else items
        items[:] = [item for item in ordered if item.nodeid not in self.done]
        self.write([item.nodeid for item in items if item.nodeid not in self.known], "left out")

    def pytest_runtest_protocol(self, item):
        if self.seconds >= self.options.seconds:
            pytest.exit("the sample is complete", pytest.ExitCode.OK)
        self.write([item.nodeid], "crashed")  # stands unless the test ends
        self.start, self.reports, self.is_too_long = time.process_time(), [], False
        signal.alarm(HANG_SECONDS)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        signal.signal(signal.SIGPROF, self.give_up)
        signal.setitimer(signal.ITIMER_PROF, self.options.longest)
        try:
            return (yield)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def give_up(self, *_):
        self.is_too_long = True
        pytest.skip("too long")

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_runtest_logfinish(self, nodeid):
        worst = max(self.reports, key=lambda report: (report.failed, report.skipped))
        seconds = round(time.process_time() - self.start, 3)
        self.seconds += seconds
        self.write([nodeid], "too long" if self.is_too_long else worst.outcome, seconds=seconds, why=worst.longreprtext)


def run_once(path, options):
    # JAX's wheel lacks some of the tests' helpers, which are then found in the checkout.
    sys.modules["jax._src"].__path__.append(str(path.resolve().parents[1] / "jax/_src"))
    arguments = [str(path), "-qq", "--tb=short", "--no-summary", "--assert=plain", "--capture=no", "-k", options.k]
    status = pytest.main([*arguments, "--continue-on-collection-errors"], plugins=[Recorder(path, options)])
    raise SystemExit(status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR))


def run(path, options):
    """Start one process after another, for as long as each dies in a test."""
    while True:
        before = failures(options.log)
        process = multiprocessing.get_context("fork").Process(target=run_once, args=(path, options))
        process.start()
        process.join()
        if process.exitcode == 0:
            return
        if failures(options.log) == before:
            Recorder(path, options).write([str(path)], "crashed", why=f"status {process.exitcode} outside any test")
            return


def summarise(log):
    counts = defaultdict(Counter)
    for test, record in read(log).items():
        counts[file_of(test)][record["outcome"]] += 1
    print(f"{'':44}", *(f"{outcome:>8}" for outcome in OUTCOMES))
    for name, count in [*sorted(counts.items()), ("all", sum(counts.values(), Counter()))]:
        print(f"{name:44}", *(f"{count[outcome]:8}" for outcome in OUTCOMES))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("-k", default="", help="as pytest's")
    parser.add_argument("--seconds", type=float, default=math.inf, help="of CPU time for each file's tests")
    parser.add_argument("--longest", type=float, default=0, metavar="SECONDS", help="of CPU time for any one test")
    parser.add_argument("--failed-in", type=Path, metavar="LOG", help="run only the failures of this earlier log")
    options = parser.parse_args()
    files = options.files
    if options.failed_in:
        wanted = failures(options.failed_in)
        files = [path for path in files if any(is_in(test, path) for test in wanted)]
    for module in PRELOADED if files else ():
        importlib.import_module(module)
    for path in files:
        run(path, options)
    summarise(options.log)


if __name__ == "__main__":
    main()
