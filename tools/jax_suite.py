"""Run files of JAX's own test suite, and count the outcomes. A crash costs one test, and a stopped run can be resumed.

    JAX_PLATFORMS=hlow,cpu JAX_NUM_GENERATED_CASES=3 python tools/jax_suite.py hlow.jsonl ../jax/tests/lax_test.py

The log has a line for each test. Tests that it already holds are not run again.
"""

import argparse
import json
import multiprocessing
import signal
import time
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import pytest

OUTCOMES = "passed", "failed", "crashed", "skipped"
CPU_SECONDS = 300  # after which a test is taken to hang


def read(log):
    """The last record of each test."""
    records = map(json.loads, log.read_text().splitlines()) if log.exists() else ()
    return {record["test"]: record for record in records}


class Recorder:
    """The pytest plug-in that chooses the tests and logs them."""

    def __init__(self, options):
        self.options = options
        self.done = read(options.log)
        self.earlier = read(options.of) if options.of else None

    def is_wanted(self, test):
        if test in self.done or zlib.crc32(test.encode()) % self.options.one_in:
            return False
        return self.earlier is None or self.earlier.get(test, {}).get("outcome") in self.options.that

    def write(self, test, outcome, **details):
        with self.options.log.open("a") as log:
            print(json.dumps({"test": test, "outcome": outcome, **details}), file=log)

    def pytest_configure(self):
        if self.options.as_cpu:
            from jax._src import config, test_util  # noqa: F401  (it defines the flag)

            config.update("jax_test_dut", "cpu")

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if self.is_wanted(item.nodeid)]

    def pytest_runtest_logstart(self, nodeid):
        self.write(nodeid, "crashed")  # stands unless the test ends
        self.start, self.reports = time.process_time(), []
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_runtest_logfinish(self, nodeid):
        worst = max(self.reports, key=lambda report: (report.failed, report.skipped))
        self.write(nodeid, worst.outcome, seconds=round(time.process_time() - self.start, 2), why=worst.longreprtext)


def run_once(path, options):
    arguments = [str(path), "-qq", "--tb=short", "--no-summary", "--assert=plain", "-k", options.k]
    status = pytest.main(arguments, plugins=[Recorder(options)])
    raise SystemExit(
        status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
    )


def run(path, options):
    """Start one process after another, for as long as each dies having got further."""
    while True:
        before = len(read(options.log))
        process = multiprocessing.Process(target=run_once, args=(path, options))
        process.start()
        process.join()
        if process.exitcode == 0:
            return
        if len(read(options.log)) == before:
            raise SystemExit(f"{path} could not be run")


def summarise(log):
    counts = defaultdict(Counter)
    for test, record in read(log).items():
        counts[Path(test.partition("::")[0]).name][record["outcome"]] += 1
    print(f"{'':36}", *(f"{outcome:>8}" for outcome in OUTCOMES))
    for name, count in counts.items():
        print(f"{name:36}", *(f"{count[outcome]:8}" for outcome in OUTCOMES))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("-k", default="", help="as pytest's")
    parser.add_argument("--one-in", type=int, default=1, metavar="N", help="run a sample")
    parser.add_argument("--of", type=Path, metavar="LOG", help="run only tests from this earlier log")
    parser.add_argument(
        "--that", nargs="+", choices=OUTCOMES, default=["failed", "crashed"], help="their outcomes there"
    )
    parser.add_argument("--as-cpu", action="store_true", help="tell the tests that the platform is called cpu")
    options = parser.parse_args()
    for path in options.files:
        run(path, options)
    summarise(options.log)


if __name__ == "__main__":
    main()
