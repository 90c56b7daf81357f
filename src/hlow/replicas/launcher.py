"""Whether this process is a rank of an MPI job. Asking imports no MPI."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from hlow.errors import ArgumentError, DeviceError

if TYPE_CHECKING:
    from hlow.replicas.mpi import Rank

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # MPICH's and its kin's; Open MPI's
_USUAL_JOIN_SECONDS = 1800
_PROCESS = os.getpid()
# What a rank that exits without having joined publishes, in the name service of MPICH's launcher.
ABSENCE = "hlow-absent"


def launched_ranks() -> int | None:
    """How many processes the launcher started, if one started this."""
    return next((int(text) for name in _SIZE_VARIABLES if (text := os.environ.get(name, "")).isdecimal()), None)


def own_rank() -> Rank | None:
    """Join the job, if there is one. Every rank must."""
    if (launched := launched_ranks()) is None:
        return None
    if launched > 1 and "mpi4py.MPI" not in sys.modules:
        _start_mpi()
    from hlow.replicas.mpi import world

    if world().count != launched:
        message = f"the launcher started {launched} processes, but MPI sees {world().count}"
        raise DeviceError(f"{message}; use the mpiexec that belongs to mpi4py's MPI")
    return world()


def join_seconds() -> int:
    """How long a rank waits for the others to join; 0 is for ever."""
    text = os.environ.get("HLOW_JOIN_SECONDS") or str(_USUAL_JOIN_SECONDS)
    if not text.isdecimal():
        raise ArgumentError(f"HLOW_JOIN_SECONDS must be a whole number, not {text!r}")
    return int(text)


def is_under_hydra() -> bool:
    return "HYDI_CONTROL_FD" in os.environ


def _start_mpi() -> None:
    import subprocess

    script = os.path.join(os.path.dirname(__file__), "watchdog.py")
    command = [sys.executable, "-I", "-S", script, str(join_seconds()), *_starter_and_count()]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        import hlow.replicas.mpi  # noqa: F401


def _starter_and_count() -> list[str]:
    """The launcher's process on this machine, if that is the parent of every rank here, and how many those are."""
    with suppress(OSError, KeyError), open(f"/proc/{os.getppid()}/comm", "rb") as name:
        if name.read().strip() == b"hydra_pmi_proxy":
            return [str(os.getppid()), os.environ["MPI_LOCALNRANKS"]]
    return []


def end_job_after_early_error() -> None:
    """At exit. A rank that has not joined has no way of hlow's to tell the others, who may be waiting for it."""
    if "hlow.replicas.mpi" in sys.modules or (launched_ranks() or 0) < 2 or os.getpid() != _PROCESS:
        return
    # JAX imports hlow just for being installed.
    if "hlow.runtime" not in sys.modules and "hlow" not in vars(sys.modules["__main__"]) and "jax" in sys.modules:
        return
    if getattr(sys, "last_value", None) is not None:
        import signal

        sys.stdout.flush()
        signal.raise_signal(signal.SIGTERM)  # launchers end a job only for a signal
    elif (mpi := sys.modules.get("mpi4py.MPI")) and is_under_hydra() and _is_running(mpi):
        with suppress(mpi.Exception):  # another rank has done so
            mpi.Publish_name(ABSENCE, str(mpi.COMM_WORLD.rank))


def _is_running(mpi: Any) -> bool:
    return bool(mpi.Is_initialized() and not mpi.Is_finalized())
