"""What `hlow check` says of a script."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hlow.errors import counted
from hlow.tools.check.arbitration import DIFFERS, ROUNDING
from hlow.tools.inspection.formatting import duration, few, first_rows, table

SKIPPED = "skipped"
_RESOLUTION = 1e-5  # seconds; in less, the way that each is called counts for more than its code


@dataclass
class Finding:
    """Of one compiled program. The times of a call are its quickest."""

    name: str
    defined_at: str
    arguments: list[str]
    compile_seconds: float
    verdict: str = SKIPPED
    detail: str = "it was never called"
    calls: int = 0
    seconds: float = 0
    xla_seconds: float = 0
    xla_compile_seconds: float = 0

    @property
    def title(self) -> str:
        return f"{self.name} ({os.path.basename(self.defined_at)})" if self.defined_at else self.name


def has_passed(findings: Sequence[Finding]) -> bool:
    verdicts = {each.verdict for each in findings}
    return DIFFERS not in verdicts and bool(verdicts - {SKIPPED})


def report_lines(script: str, findings: Sequence[Finding], *, has_finished: bool) -> Iterator[str]:
    compared = sorted((x for x in findings if x.verdict != SKIPPED), key=lambda x: -x.calls * x.xla_seconds)
    if compared:
        yield from _times(compared)
    for verdict, label in (SKIPPED, "skipped"), (ROUNDING, "within rounding"), (DIFFERS, "FAIL"):
        details = Counter(f"{label}: {x.title}: {x.detail}" for x in findings if x.verdict == verdict)
        yield from (line + f" ({count} times)" * (count > 1) for line, count in details.items())
    differing, skipped = sum(x.verdict == DIFFERS for x in compared), len(findings) - len(compared)
    rest = f", and {skipped} could not be compared" * bool(skipped)
    agreement = f"hlow agrees with XLA on {counted(len(compared), 'program')}{rest}"
    if not compared:
        yield f"FAIL {script}: no program was compared"
    elif differing:
        yield f"FAIL {script}: hlow differs from XLA on {differing} of {counted(len(compared), 'program')}{rest}"
    elif not has_finished:
        yield f"FAIL {script}: it did not finish; until then, {agreement}"
    else:
        yield f"ok {script}: {agreement}"


def _times(compared: Sequence[Finding]) -> Iterator[str]:
    rows = (
        (x.title, x.verdict, x.calls, *_race(x.seconds, x.xla_seconds))
        + (
            duration(x.compile_seconds),
            duration(x.xla_compile_seconds),
            few([each.rpartition(" ")[2] for each in x.arguments], 3),
        )
        for x in compared
    )
    heads = "program", "results", ">calls", ">hlow", ">XLA", ">speed-up", ">hlow compile", ">XLA compile", "arguments"
    yield from first_rows(table(heads, rows))
    running = sum(x.calls * x.seconds for x in compared), sum(x.calls * x.xla_seconds for x in compared)
    compiling = sum(x.compile_seconds for x in compared), sum(x.xla_compile_seconds for x in compared)
    totals = {"running": running, "compiling": compiling, "both": tuple(map(sum, zip(running, compiling)))}
    yield ""
    heads_of_totals = "over all their calls", ">hlow", ">XLA", ">speed-up"
    yield from table(heads_of_totals, ((name, *_race(*pair)) for name, pair in totals.items()))
    yield ""


def _race(ours: float, theirs: float) -> tuple[str, ...]:
    texts = [duration(x) if x >= _RESOLUTION else f"< {duration(_RESOLUTION)}" for x in (ours, theirs)]
    return *texts, f"{theirs / ours:.2f}" if min(ours, theirs) >= _RESOLUTION else ""
