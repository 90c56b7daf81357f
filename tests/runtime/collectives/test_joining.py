"""A rank's own side of joining a job, with no launcher. `test_mpi.py` has whole jobs."""

import io
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

import hlow
from hlow.runtime.collectives import watchdog
from hlow.system import launcher


@pytest.fixture
def signals(monkeypatch):
    """Lists the signals that would have been sent."""
    sent = []
    monkeypatch.setattr(watchdog, "os", SimpleNamespace(getppid=lambda: "rank", kill=lambda _, kind: sent.append(kind)))
    monkeypatch.setattr(signal, "raise_signal", sent.append)
    monkeypatch.setattr(watchdog, "_STEP", 0.01)
    return sent


@pytest.fixture
def rank(monkeypatch):
    """The end of the watchdog's standard input that a rank would hold."""
    reading, writing = os.pipe()
    with io.FileIO(reading) as theirs, io.FileIO(writing, "w") as ours:
        monkeypatch.setattr(sys, "stdin", theirs)
        yield ours


def test_the_watchdog_leaves_a_rank_that_gets_through(signals, rank):
    rank.close()
    watchdog.watch(1, os.getpid(), 99)
    assert signals == []


def test_where_processes_cannot_be_seen_only_the_limit_ends_a_rank(signals, rank, capsys):
    watchdog.watch(0.2, 1 << 30, 2)
    assert signals == [signal.SIGKILL] and "not joined the job after 0.2 s" in capsys.readouterr().err


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/children"), reason="needs Linux's list of children")
@pytest.mark.parametrize("started, message", [(1, "has not joined"), (2, "has exited without joining")])
def test_the_watchdog_counts_the_ranks_that_live(signals, rank, capsys, started, message):
    with subprocess.Popen(["sh", "-c", "echo; cat; true"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as starter:
        starter.stdin.write(b"seen\n")
        starter.stdin.flush()
        assert [starter.stdout.readline() for _ in range(2)] == [b"\n", b"seen\n"]
        watchdog.watch(0.2, starter.pid, started)
    assert signals == [signal.SIGKILL] and message in capsys.readouterr().err


@pytest.mark.parametrize("size, sent", [("2", [signal.SIGTERM]), ("1", [])])
def test_an_uncaught_error_before_joining_is_signalled(signals, monkeypatch, size, sent):
    monkeypatch.setenv("PMI_SIZE", size)
    monkeypatch.setattr(sys, "last_value", ValueError(), raising=False)
    monkeypatch.setattr(sys.modules["__main__"], "hlow", hlow, raising=False)
    launcher.end_job_after_early_error()
    assert signals == sent


def test_the_limit_must_be_a_number(monkeypatch):
    monkeypatch.setenv("HLOW_JOIN_SECONDS", "soon")
    with pytest.raises(hlow.ArgumentError, match="HLOW_JOIN_SECONDS must be a whole number"):
        launcher.join_seconds()
