"""Whether this process is a rank of an MPI job. Asking imports no MPI."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

from hlow.errors import ArgumentError

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # MPICH's and its kin's; Open MPI's
_LOCAL_SIZE_VARIABLES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
_USUAL_JOIN_SECONDS = 1800
_PROCESS = os.getpid()
# What a rank that exits without having joined publishes, in the name service of MPICH's launcher.
ABSENCE = "hlow-absent"


def launched_ranks() -> int | None:
    """How many processes the launcher started, if one started this."""
    return _first_number(_SIZE_VARIABLES)


def ranks_on_this_machine() -> int:
    return _first_number(_LOCAL_SIZE_VARIABLES) or 1


def _first_number(variables: tuple[str, ...]) -> int | None:
    return next((int(text) for name in variables if (text := os.environ.get(name, "")).isdecimal()), None)


def join_seconds() -> int:
    """How long a rank waits for the others to join; 0 is for ever."""
    text = os.environ.get("HLOW_JOIN_SECONDS") or str(_USUAL_JOIN_SECONDS)
    if not text.isdecimal():
        raise ArgumentError(f"HLOW_JOIN_SECONDS must be a whole number, not {text!r}")
    return int(text)


def is_under_hydra() -> bool:
    return "HYDI_CONTROL_FD" in os.environ


def end_job_after_early_error() -> None:
    """At exit. A rank that has not joined has no way of hlow's to tell the others, who may be waiting for it."""
    if "hlow.runtime.collectives.mpi" in sys.modules or (launched_ranks() or 0) < 2 or os.getpid() != _PROCESS:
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
