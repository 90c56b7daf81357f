"""Starting real MPI jobs, on this machine only."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_MPIEXEC = Path(sys.executable).with_name("mpiexec")  # the `mpi` extra puts it there
needs_mpi = pytest.mark.skipif(not _MPIEXEC.exists(), reason="needs hlow[mpi]")


def launch(count, *arguments, cwd=None):
    """Run Python with these arguments on each rank. A job that hangs is ended by its launcher."""
    tests = Path(__file__).parents[1]
    path = os.pathsep.join([str(tests.with_name("src")), str(tests)])  # this checkout, whichever is installed
    settings = {"PYTHONPATH": path, "MPIEXEC_TIMEOUT": "400", "HLOW_THREADS": "1"}
    command = [_MPIEXEC, "-launcher", "fork", "-localhost", "127.0.0.1", "-n", str(count), sys.executable, *arguments]
    environment = {**os.environ, **settings, "UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}
    return subprocess.run(command, env=environment, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
