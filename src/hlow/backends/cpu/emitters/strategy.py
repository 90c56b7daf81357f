"""What a CPU emitter declares about a fusion, and what it is handed to emit it.

`Phase` does the parallel task partitioning. In XLA: ParallelTaskAssigner.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hlow.analysis.accesses import results_at
from hlow.backends.cpu import tuning
from hlow.backends.cpu.runtime.abi import BlasUse
from hlow.codegen.arrays import Buffer
from hlow.codegen.elemental import Elemental
from hlow.indexing import MultiIndex
from hlow.indexing.rounding import ceil_div, round_up
from hlow.ir import Computation, Dims, Node, Op
from hlow.ir.records import dataclass
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.target import Target
from hlow.llvm.values import Value
from hlow.options import Options


@dataclass(frozen=True)
class Job:
    """A fusion to emit. Its parameters are the kernel's inputs, and its results the outputs."""

    fusion: Computation
    target: Target
    options: Options
    # If not 0, the kernel is a stage of a row pipeline. Each output is then this many equal ranges of memory,
    # and the strategy must be one phase with no shared scratch, whose unit i makes range i.
    rows: int = 0
    is_tight: bool = False  # whether it runs many times, in a short loop

    @property
    def threads(self) -> int:
        """They may decide how work is cut up, but never the order of a sum."""
        return threads_for(self.target, self.options)


def is_worth_a_fork(cost: float, *, is_awake: bool) -> bool:
    """In a loop, workers stay awake."""
    return cost >= tuning.TASK_COST * (tuning.TASKS_WORTH_SHARING if is_awake else tuning.TASKS_WORTH_WAKING)


def threads_for(target: Target, options: Options) -> int:
    return options.threads or target.cores


@dataclass(frozen=True)
class Frame:
    """The function that does units `begin` to `end` of a phase."""

    k: Kernel
    fusion: Computation
    element: Elemental  # reads `inputs`, and computes whatever else the fusion holds
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    shared: Pointer  # scratch that all phases and threads see
    local: Pointer  # scratch of this thread's own; it does not outlast the call
    begin: Value
    end: Value
    imported: Callable[[str], Pointer]  # a library's function, such as "lapack.dgetrf"

    @property
    def limits(self) -> tuple[Value, Value] | None:
        """`begin` and `end`, unless this one call does every unit."""
        return None if self.end.constant is not None else (self.begin, self.end)

    @property
    def reads_outputs(self) -> bool:
        """Whether the kernel reads an input that it overwrites in place."""
        return any(not buffer.pointer.readonly for buffer in self.inputs)

    def store_results(self, node: Node, at: MultiIndex, *values: Value) -> None:
        """Given an element of the hero, compute the fusion's epilogue and store its results."""
        # The epilogue wants only this element, though through reshapes it may spell the index another way.
        self.element.assume(node, *values)
        self.store_all(at, next(node.type.leaves()).dims)

    def store_all(self, at: MultiIndex, dims: Dims) -> None:
        """Store the element of each result that is at this index in `dims`. All loads come before any store."""
        wanted = results_at(self.fusion, at, dims)
        values = [self.element(choice.operand, choice.at) for choice in wanted]
        for output, choice, value in zip(self.outputs, wanted, values):
            # LLVM would make a masked store of a select in place. On AVX2 that is slow, and stalls the next load.
            output[choice.at] = value.frozen() if choice.operand.op is Op.SELECT and self.reads_outputs else value


@dataclass(frozen=True, eq=False)
class Phase:
    """Independent units of work. However they are grouped into tasks, they give the same bits."""

    emit: Callable[[Frame], None]
    units: int = 1
    unit_cost: float = 0  # in vector instructions
    multiple: int = 1  # `begin` is always a multiple of this, and so is `end` unless it is the last
    own_share: float = 1  # of the cost; the rest is in the outlined kernels, libraries or stages that it calls
    stages: Sequence[Phase] = ()  # of a row pipeline

    @property
    def cost(self) -> float:
        return self.units * self.unit_cost

    def grain(self, threads: int) -> int:
        """The grain size: units to a task. Tasks come in whole rounds of the threads, while they are worth a fork."""
        rounds = ceil_div(math.ceil(self.cost / tuning.TASK_COST), threads)
        most = int(2 * self.cost / tuning.LEAST_TASK_COST)  # a task that is worth a thread is worth halving
        tasks = max(2, min(rounds * threads, most))
        grain = round_up(max(1, ceil_div(self.units, tasks)), self.multiple)
        # Rounding may have left the last round part empty.
        return min(grain, grain - self.multiple or grain, key=lambda n: n * ceil_div(ceil_div(self.units, n), threads))

    @property
    def is_shared(self) -> bool:
        """Whether there is enough work to involve other threads, if they are awake."""
        return self.units > self.multiple and is_worth_a_fork(self.cost, is_awake=True)

    def is_worth_a_fork(self, *, is_awake: bool) -> bool:
        return self.is_shared and is_worth_a_fork(self.cost, is_awake=is_awake)

    def tasks(self, threads: int) -> int:
        return ceil_div(self.units, self.grain(threads)) if self.is_shared else 1


@dataclass(frozen=True)
class Strategy:
    """How a fusion runs: phases, one after another, and the scratch that they need (64-byte aligned)."""

    name: str
    phases: Sequence[Phase]
    shared_bytes: int = 0
    local_bytes: int = 0
    blas: BlasUse = BlasUse.NONE
