"""Starting real MPI jobs: on this machine, or on two hosts that are network namespaces of it."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

_MPIEXEC = Path(sys.executable).with_name("mpiexec")  # the `mpi` extra puts it there
_TESTS = Path(__file__).parents[1]
_TWO_HOSTS = ["sh", _TESTS / "support" / "two_hosts.sh"]
# This checkout, whichever is installed.
PYTHONPATH = os.pathsep.join(map(str, [_TESTS.with_name("src"), _TESTS, _TESTS / "support" / "startup"]))
needs_mpi = pytest.mark.skipif(not _MPIEXEC.exists(), reason="needs hlow[mpi]")


def launch(count, *arguments, cwd=None, **variables):
    """Run Python with these arguments on each rank. A job that hangs is ended by its launcher."""
    command = [_MPIEXEC, "-launcher", "fork", "-localhost", "127.0.0.1", "-n", str(count), sys.executable, *arguments]
    return _run(command, cwd, UCX_TLS="self,sm", FI_PROVIDER="shm", **variables)


def launch_on_two_hosts(*arguments, **variables):
    """A rank on each, with nothing but TCP between them."""
    if refusal := _refusal_of_namespaces():
        pytest.skip(f"needs network namespaces: {refusal}")
    remote = ["-launcher", "rsh", "-launcher-exec", _TESTS / "support" / "other_host.sh"]
    command = [*_TWO_HOSTS, _MPIEXEC, *remote, "-hosts", "192.0.2.1,192.0.2.2", "-n", "2", sys.executable, *arguments]
    return _run(command, MPIR_CVAR_CH4_NETMOD="ofi", FI_PROVIDER="tcp", FI_TCP_IFACE="wire", **variables)


@functools.cache
def _refusal_of_namespaces():
    trial = _run([*_TWO_HOSTS, "true"])
    return trial.returncode and (trial.stderr or "failed")


def _run(command, cwd=None, **variables):
    settings = {"PYTHONPATH": PYTHONPATH, "MPIEXEC_TIMEOUT": "400", "HLOW_THREADS": "1"}
    settings["TPU_SKIP_MDS_QUERY"] = "1"  # so that JAX never asks a cloud what cluster this is
    environment = {**os.environ, **settings, **variables}
    return subprocess.run(command, env=environment, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
