"""Joining an MPI job. MPI is imported only if a launcher started this process."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from hlow.errors import DeviceError
from hlow.system.launcher import join_seconds, launched_ranks

if TYPE_CHECKING:
    from hlow.runtime.collectives.mpi import Rank


class JobDevice(NamedTuple):
    """One of the devices that JAX lists, in this process or another."""

    name: str  # in its own process
    process: int = 0  # JAX's number, which a script may choose
    rank: int = 0
    gpu: str | None = None  # see `nccl.gpu_behind`


def devices_of_job(names: Sequence[str], process: int, processes: int) -> tuple[JobDevice, ...]:
    """Every process's devices, given this one's. All must ask at once."""
    if (rank := own_rank()) is None:
        message = f"this job has {processes} processes, and hlow needs MPI between them"
        raise DeviceError(f"{message}; start it with `mpiexec -n {processes} python ...`")
    if rank.count != processes:
        raise DeviceError(f"jax.distributed was given {processes} processes, but mpiexec started {rank.count}")
    from hlow.runtime.collectives.nccl import gpu_behind

    lists = rank.all_gathered([JobDevice(name, process, rank.number, gpu_behind(name)) for name in names])
    return tuple(sorted((device for each in lists for device in each), key=lambda device: device.process))


def own_rank() -> Rank | None:
    """Join the job, if there is one. Every rank must."""
    if (launched := launched_ranks()) is None:
        return None
    if launched > 1 and "mpi4py.MPI" not in sys.modules:
        _start_mpi()
    from hlow.runtime.collectives.mpi import world

    if world().count != launched:
        message = f"the launcher started {launched} processes, but MPI sees {world().count}"
        raise DeviceError(f"{message}; use the mpiexec that belongs to mpi4py's MPI")
    return world()


def _start_mpi() -> None:
    import subprocess

    script = os.path.join(os.path.dirname(__file__), "watchdog.py")
    command = [sys.executable, "-I", "-S", script, str(join_seconds()), *_starter_and_count()]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        import hlow.runtime.collectives.mpi  # noqa: F401


def _starter_and_count() -> list[str]:
    """The launcher's process on this machine, if that is the parent of every rank here, and how many those are."""
    with suppress(OSError, KeyError), open(f"/proc/{os.getppid()}/comm", "rb") as name:
        if name.read().strip() == b"hydra_pmi_proxy":
            return [str(os.getppid()), os.environ["MPI_LOCALNRANKS"]]
    return []
