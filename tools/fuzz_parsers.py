"""Fuzz the parsers, the verifier and the compilers with atheris: any text must give a module or an HlowError.

    pip install atheris
    python tools/fuzz_parsers.py hlo findings/ --minutes 10 --seeds programs/ --devices cpu cpu cuda-sim

The shortest input for each fault is kept in the findings folder, beside its traceback, and `log.tsv` there counts the
work. Time is CPU time throughout, so a busy machine causes no false hang.
"""

import argparse
import faulthandler
import os
import random
import re
import resource
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
LONGEST_SEED = 12_000
HANG_SECONDS = 8
MEMORY_BYTES = 6 << 30


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("language", choices=["hlo", "mlir"])
    parser.add_argument("findings", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seeds", type=Path, nargs="*", default=[], help="folders with .hlo and .mlir files")
    parser.add_argument("--devices", nargs="*", default=[], help="each new module is compiled for one of these")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.findings.mkdir(parents=True, exist_ok=True)
    if arguments.worker:
        Worker(arguments).fuzz()
    else:
        supervise(arguments)


def supervise(arguments):
    """An abort in native code ends a worker, so its last input is saved and another takes over."""
    folder = arguments.findings
    while (left := arguments.minutes - _children_seconds() / 60) > 0.1:
        with (folder / "worker.log").open("w") as log:
            command = [sys.executable, *sys.argv, "--worker", "--minutes", str(left)]
            status = subprocess.run(command, stdout=log, stderr=log, check=False).returncode
        if status != 0:
            output = (folder / "worker.log").read_text(errors="replace")[-6000:]
            if not (folder / "current").exists():
                sys.exit(output)
            (folder / "current").rename(folder / f"died-{time.time_ns()}.txt").with_suffix(".log").write_text(output)


def _children_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


class Hang(BaseException):
    pass


class Worker:
    def __init__(self, arguments):
        import atheris

        sys.path.insert(0, str(TESTS))
        with atheris.instrument_imports(include=["hlow.frontends", "hlow.ir"]):
            import hlow.frontends
            import hlow.ir.printer  # noqa: F401
        from support import any_text, mutations

        self.atheris, self.checks, self.arguments = atheris, any_text, arguments
        self.mutator = mutations.Mutator(seeds_in(arguments.seeds, arguments.language))
        self.counts, self.compiled, self.logged = Counter(), set(), 0.0

    def fuzz(self):
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
        signal.signal(signal.SIGPROF, self.interrupt)
        faulthandler.register(signal.SIGXCPU, chain=True)
        faulthandler.enable()
        flags = ["-timeout=1000000", "-rss_limit_mb=0", f"-max_len={2 * LONGEST_SEED}", "-len_control=0"]
        flags += ["-mutate_depth=2", "-report_slow_units=1000000", f"-artifact_prefix={self.arguments.findings}/"]
        self.atheris.Setup([sys.argv[0], *flags], self.test, custom_mutator=self.mutate)
        self.atheris.Fuzz()

    def interrupt(self, *_):
        raise Hang(f"no end after {HANG_SECONDS} s")

    def mutate(self, data, longest, seed):
        """libFuzzer's corpus drifts towards broken texts, so most variants start from a seed."""
        generator = random.Random(seed)
        if generator.random() < 0.05:
            return self.atheris.Mutate(data, longest)
        text = _decoded(data) if data and generator.random() < 0.4 else self.mutator.seed(generator)
        text = self.mutator.mutate(generator, text)
        return (self.mutator.repair(text) if self.arguments.devices else text).encode(errors="surrogatepass")[:longest]

    def test(self, data):
        (self.arguments.findings / "current").write_bytes(data)
        now = time.process_time()
        # Python's handler cannot run during a hang in native code; this limit then ends the process.
        resource.setrlimit(resource.RLIMIT_CPU, (int(now) + 3 * HANG_SECONDS, resource.RLIM_INFINITY))
        try:
            signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
            self.check(_decoded(data))
        except (Exception, Hang) as error:
            signal.setitimer(signal.ITIMER_PROF, 0)
            self.record(data, error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        is_over = now > 60 * self.arguments.minutes
        if is_over or now > self.logged + 10:
            self.log(now)
        if is_over:
            os._exit(0)

    def check(self, text):
        self.counts["inputs"] += 1
        if module := self.checks.module_in(text):
            self.counts["modules"] += 1
            if self.arguments.devices and hash(module.entry) not in self.compiled:
                self.compiled.add(hash(module.entry))
                device = random.choice(self.arguments.devices)
                self.counts[device if self.checks.compiles(module, device) else "refused"] += 1

    def record(self, data, error):
        """Faults are told apart by their kind, and by the last functions of hlow's that they passed through."""
        self.counts["faults"] += 1
        frames = [x for x in traceback.extract_tb((error.__cause__ or error).__traceback__) if "hlow" in x.filename]
        places = [f"{Path(x.filename).stem}.{x.name}" for x in frames[-3:]] or [str(error)[:40]]
        name = re.sub(r"[^\w-]+", "_", "-".join([type(error).__name__, *places[::-1]]))
        path = self.arguments.findings / f"{name}.txt"
        if not path.exists() or path.stat().st_size > len(data):
            path.write_bytes(data)
            path.with_suffix(".log").write_text("".join(traceback.format_exception(error)), errors="replace")

    def log(self, now):
        with (self.arguments.findings / "log.tsv").open("a") as log:
            counts = [f"{name}={count}" for name, count in self.counts.items()]
            print(self.arguments.language, f"seconds={now - self.logged:.1f}", *counts, sep="\t", file=log)
        self.counts, self.logged = Counter(), now


def _decoded(data):
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return data.decode(errors="surrogateescape")


def seeds_in(folders, language):
    """The programs in the folders, and those that are written out in the tests."""
    from support.samples import samples

    texts = samples()
    for folder in folders:
        texts += [path.read_text(errors="replace") for path in sorted(folder.rglob(f"*.{language}"))]
    return [text for text in texts if len(text) < LONGEST_SEED and ("func.func" in text) == (language == "mlir")]


if __name__ == "__main__":
    main()
