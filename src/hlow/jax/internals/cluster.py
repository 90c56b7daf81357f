"""`jax.distributed.initialize()` with no arguments under any mpiexec. JAX itself knows only Open MPI's.

`_hlow_startup` imports this, which registers it.
"""

from __future__ import annotations

import socket
from contextlib import suppress
from typing import Any

from hlow.jax.internals import NAME, is_default_platform


class _MpiCluster:
    """JAX's `ClusterEnv`."""

    name, opt_in_only_method = NAME, False
    is_env_present = staticmethod(is_default_platform)

    @staticmethod
    def get_coordinator_address(timeout_secs: int | None, override_coordinator_port: str | None) -> str:
        rank = _rank()
        port = override_coordinator_port or (rank.number == 0 and _free_port())
        hosts, ports = zip(*rank.all_gathered((socket.gethostname(), port)))
        return f"{hosts[0] if len(set(hosts)) > 1 else '127.0.0.1'}:{ports[0]}"

    @staticmethod
    def get_process_count() -> int:
        return int(_rank().count)

    @staticmethod
    def get_process_id() -> int:
        return int(_rank().number)

    @staticmethod
    def get_local_process_id() -> int:
        """JAX gives the process the GPU with this number."""
        rank, host = _rank(), socket.gethostname()
        return int(rank.all_gathered(host)[: rank.number].count(host))


def _rank() -> Any:
    from hlow.runtime.collectives.joining import own_rank

    return own_rank()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


with suppress(ImportError, AttributeError):  # a release that hlow refuses once it is asked for
    from jax._src.clusters import ClusterEnv

    _clusters: Any = ClusterEnv._cluster_types
    _clusters.insert(0, _MpiCluster)  # first, since inside a Slurm job Slurm's variables count mpiexec's proxies
