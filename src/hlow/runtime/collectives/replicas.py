"""A program that runs on several devices: as threads of this process, or on the ranks of an MPI job."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hlow.errors import ArgumentError
from hlow.ir import Computation, Module
from hlow.ir.digests import digest_of
from hlow.options import Options
from hlow.passes.sharding.collective_layouts import hoist_transposes
from hlow.passes.sharding.collective_lowering import ACROSS_DEVICES, CollectiveLowering
from hlow.passes.sharding.primitives import COLLECTIVE
from hlow.passes.sharding.replica_groups import partitioning_over
from hlow.runtime.collectives import transfers
from hlow.runtime.collectives.communicator import Communicator
from hlow.runtime.collectives.joining import own_rank
from hlow.runtime.collectives.members import replicate
from hlow.runtime.collectives.threads import run_together
from hlow.system.launcher import launched_ranks

if TYPE_CHECKING:
    from hlow.backends.cpu.runtime.loader import LoadedProgram
    from hlow.runtime.collectives.spread import Spread

_MOST_THREADS = 1024

Results = tuple[Any, ...]


def spans_devices(module: Module) -> bool:
    return any(node.op in ACROSS_DEVICES for computation in module.computations() for node in computation.nodes)


def replicas_for(module: Module, count: int | None) -> Replicas | None:
    """The copies that a module runs as. By default, one with no collectives runs alone, even under mpiexec."""
    partitioning, launched = module.partitioning, launched_ranks()
    if count is None:
        if partitioning.is_automatic:
            is_alone = not launched
        elif module.specialize:  # it has no instructions to look at yet
            is_alone = partitioning.devices == 1
        else:
            is_alone = not (partitioning.inputs or partitioning.outputs or spans_devices(module))
        if is_alone:
            return None
        count = launched or partitioning.devices
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
        raise ArgumentError(f"replicas must be a whole number, 1 or more, not {count!r}")
    return Replicas(module, int(count), _one_on_each_rank(module, int(count)))


def _one_on_each_rank(module: Module, count: int) -> Spread | None:
    """Under mpiexec, every rank must ask for this at once."""
    if (rank := own_rank()) is None:
        return None
    from hlow.runtime.collectives.spread import Spread

    rank.agree(_digest(module.entry, count, module.partitioning.replicas, module.partitioning.partitions))
    if count != rank.count:
        raise ArgumentError(f"the program is to run as {count} replicas, but mpiexec started {rank.count}")
    return Spread(rank, rank.one_each)


class Replicas:
    """`count` copies of a program: threads of this process, unless they are `spread` over ranks."""

    def __init__(self, module: Module, count: int, spread: Spread | None) -> None:
        self.count, self.spread = count, spread
        if not spread and count > _MOST_THREADS:
            raise ArgumentError(f"one process can run {_MOST_THREADS} replicas at most, not {count}; use mpiexec")
        self.partitioning = partitioning_over(self.count, module.partitioning)

    @property
    def are_threads(self) -> bool:
        return self.spread is None and self.count > 1

    def lowering(self, device: str, options: Options) -> Callable[[Computation], Computation]:
        """The pass that turns collectives into calls of the communicator that joins these replicas."""
        return functools.partial(self._lower, device=device, deterministic=options.deterministic)

    def _lower(self, entry: Computation, *, device: str, deterministic: bool) -> Computation:
        entry = hoist_transposes(entry)
        if self.spread is None:
            lowering = CollectiveLowering("", self.partitioning, transfers.reduces, shares_memory=True)
            lowering.overlaps = device != "cpu"  # there, a collective needs the very processors that the work does
            return lowering.computation(entry)
        from hlow.runtime.collectives import mpi_transfers, nccl

        gpus, program = self.spread.gpus, ""  # JAX lets the ranks' programs differ, if only in their constants
        if gpus is None:
            gpus, program = self.spread.rank.all_gathered(nccl.gpu_behind(device)), _digest(entry)[:8]
        reduces, target = (nccl.reduces, nccl.TARGET) if nccl.joins(gpus) else (mpi_transfers.reduces, COLLECTIVE)
        if deterministic:  # neither library promises an order for its sums
            reduces = Communicator.reduces
        return CollectiveLowering(program, self.partitioning, reduces, target).computation(entry)

    def adopt(self, program: LoadedProgram, requests: Sequence[Computation]) -> None:
        """Have a CPU program call the collectives of one process itself."""
        if self.spread is None:
            replicate(program, requests, self.count)
        elif len(self.spread.own) > 1 and not requests:  # its devices here can be launched like any others
            replicate(program, requests, len(self.spread.own))

    def run_own(self, call: Callable[..., Results], /, *positional: Any, **named: Any) -> Results:
        """Run the one replica that this process has."""
        job = functools.partial(call, *positional, **named)
        if self.spread:
            return self.spread.run([job])[0]
        if self.count > 1:
            raise ArgumentError(f"the program runs as {self.count} replicas; give run_replicas the arguments of each")
        return run_together([job])[0]

    def run_all(self, call: Callable[..., Results], arguments: Sequence[Any]) -> list[Results]:
        if self.spread:
            raise ArgumentError("under mpiexec each process is one replica; call the program with its own arguments")
        return run_together(jobs_for(call, arguments, self.count))


def jobs_for(call: Callable[..., Results], arguments: Sequence[Any], count: int) -> list[Callable[[], Results]]:
    if not isinstance(arguments, Sequence) or len(arguments) != count:
        given = len(arguments) if isinstance(arguments, Sequence) else type(arguments).__name__
        raise ArgumentError(f"run_replicas takes a list with the arguments of each of {count} replicas, not {given}")
    for number, each in enumerate(arguments):
        if not isinstance(each, list | tuple | Mapping):
            raise ArgumentError(f"the arguments of replica {number} must be a list, a tuple or a dict of arrays")
    return [functools.partial(call, **x) if isinstance(x, Mapping) else functools.partial(call, *x) for x in arguments]


def _digest(entry: Computation, *numbers: int) -> str:
    return hashlib.sha256(ascii((digest_of(entry), numbers)).encode()).hexdigest()
