"""A script that ends its parent, a rank, if that waits in vain for the others to start MPI.

The rank cannot do so itself: MPI_Init blocks, cannot be cancelled, and holds the GIL. It closes this script's standard
input once it is through. The arguments are the seconds to wait, and, if they are known, the process that started this
machine's ranks and how many it started.
"""

from __future__ import annotations

import itertools
import os
import select
import signal
import sys
from pathlib import Path

_STEP = 0.25  # seconds
_STEPS_TO_BE_SURE = 8  # that a rank has gone, and is not still to be started


def watch(seconds: int, starter: int = 0, started: int = 0) -> None:
    rank, missed = os.getppid(), 0
    for step in itertools.count(1):
        if select.select([sys.stdin], [], [], _STEP)[0]:
            return
        missed = missed + 1 if starter and _living_children(starter) < started else 0
        if missed == _STEPS_TO_BE_SURE:
            return _end(rank, "a rank has exited without joining the job, and the others still need it")
        if 0 < seconds <= step * _STEP:
            return _end(rank, f"some rank has not joined the job after {seconds} s (HLOW_JOIN_SECONDS)")


def _living_children(process: int) -> int:
    children = _text(f"/proc/{process}/task/{process}/children").split()
    states = [_text(f"/proc/{child}/stat").rpartition(")")[2].split()[:1] for child in children]
    return sum(state not in ([], ["Z"]) for state in states) if children else sys.maxsize  # the system does not tell


def _text(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _end(rank: int, reason: str) -> None:
    print(f"hlow: error: {reason}", file=sys.stderr, flush=True)
    os.kill(rank, signal.SIGKILL)  # a handler in Python could not run


if __name__ == "__main__":
    watch(*map(int, sys.argv[1:]))
