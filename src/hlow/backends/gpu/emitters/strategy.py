"""What a GPU emitter declares about a fusion, and what it is handed to emit it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import accumulate

from hlow.backends.gpu.dialects.thread import ALIGNMENT, Thread
from hlow.backends.gpu.targets import Gpu
from hlow.backends.gpu.tuning import Tuning
from hlow.codegen.arrays import Buffer
from hlow.codegen.elemental import Elemental
from hlow.codegen.indices import as_index, counting, value_of
from hlow.indexing import ZERO, Index, delinearize
from hlow.indexing.rounding import ceil_div, round_up
from hlow.ir import Computation, Dims, Node, Shape
from hlow.ir.records import dataclass
from hlow.llvm.builder import Kernel
from hlow.llvm.values import Value
from hlow.options import Options


@dataclass(frozen=True)
class Job:
    """A fusion to emit. Its parameters are the kernels' inputs, and its results the outputs."""

    fusion: Computation
    target: Gpu
    options: Options

    @property
    def tuning(self) -> Tuning:
        return self.target.tuning

    def blocks_for(self, tiles: int, threads: int) -> int:
        """How many blocks should share some tiles evenly."""
        return ceil_div(tiles, ceil_div(tiles, max(1, self.tuning.waves * self.target.wave // threads)))


@dataclass(frozen=True)
class Frame:
    """One kernel, as its emitter sees it."""

    thread: Thread
    block: Index
    fusion: Computation
    element: Elemental  # reads the inputs, and computes whatever else the fusion holds
    outputs: Sequence[Buffer]
    scratch: Sequence[Buffer] = ()
    numbers: Sequence[Value] = ()
    block_y: Index = ZERO

    @property
    def k(self) -> Kernel:
        return self.thread.k

    def store_results(self, offset: Index, size: int) -> None:
        """Compute and store, at one offset, each result that has `size` elements."""
        chosen = [(x, out) for x, out in zip(self.fusion.results, self.outputs) if x.shape.size == size]
        # An output may overwrite an input that another result reads, so the stores come last.
        values = [self.element(x, delinearize(offset, x.dims)) for x, _ in chosen]
        for (_, output), value in zip(chosen, values):
            output.store(offset, value)

    def tiles(self, count: int) -> AbstractContextManager[Index]:
        """A loop over this block's share of some tiles."""
        return striding(self.k, self.block, count, self.block.high + 1)

    @contextmanager
    def items(self, count: int) -> Iterator[Index]:
        """A grid-stride loop: this thread's share of the numbers below `count`."""
        threads, own = self.thread.threads, self.thread.id
        if count % threads == 0:  # by whole tiles, so that the index algebra sees the thread's index in one
            with self.tiles(count // threads) as tile:
                yield tile * threads + own
        else:
            with striding(self.k, self.block * threads + own, count, (self.block.high + 1) * threads) as number:
                yield number


@dataclass(frozen=True)
class Phase:
    """One launch. Phases with the same `emit` are one kernel, launched with different `numbers`."""

    emit: Callable[[Frame], None]
    threads: int
    blocks: int
    blocks_y: int = 1
    numbers: tuple[int, ...] = ()
    is_deterministic: bool = True  # not where floats meet in atomics, and round in the order that threads run
    # What `grid_stride` was given, which a block of any size can do.
    items: tuple[int, Callable[[Frame, Index], None]] | None = None

    def launched_with(self, *numbers: int) -> Phase:
        return replace(self, numbers=numbers)


@dataclass(frozen=True)
class Strategy:
    """How a fusion runs: launches, one after another, and the arrays that pass between them."""

    name: str
    phases: Sequence[Phase]
    scratch: Sequence[Shape] = ()
    shared_bytes: int = 0  # at most; only a strategy that may share a kernel with others says

    @property
    def scratch_offsets(self) -> list[int]:
        """Where each array starts in the workspace, and where the last one ends."""
        return list(accumulate((round_up(x.nbytes, ALIGNMENT) for x in self.scratch), initial=0))


@contextmanager
def below(k: Kernel, index: Index, limit: int) -> Iterator[Index]:
    """Go on only where an index is below a limit; gives that index, with its narrower range."""
    if index.high < limit:
        yield index
    else:
        value = value_of(k, index)
        with k.when(value < limit):
            yield as_index(value, min(index.low, limit - 1), limit - 1)


@contextmanager
def striding(k: Kernel, start: Index, stop: int, step: int) -> Iterator[Index]:
    """Count from `start`, which is below `step`, up to `stop`."""
    if stop <= step or stop % step == 0:
        with counting(k, 0, ceil_div(stop, step)) as i, below(k, i * step + start, stop) as index:
            yield index
    else:
        # A test inside the loop would keep the assembler from starting several rounds' loads together.
        with k.loop(value_of(k, start), stop, step) as counter:
            yield as_index(counter, 0, stop - 1)


def grid_stride(job: Job, count: int, emit: Callable[[Frame, Index], None], threads: int = 0) -> Phase:
    """A grid-stride loop that calls `emit` on each number below `count`. Neighbouring threads take neighbours."""
    threads = min(threads or job.tuning.threads, count)
    blocks = job.blocks_for(ceil_div(count, threads), threads)

    def emit_all(frame: Frame) -> None:
        with frame.items(count) as number:
            emit(frame, number)

    return Phase(emit_all, threads, blocks, items=(count, emit))


def cost_of(nodes: Sequence[Node]) -> int:
    """Roughly, instructions for each element."""
    return sum(node.op.row.cost * (2 if x.dtype.bits > 32 else 1) for node in nodes for x in node.type.leaves())


def row_length(dims: Dims) -> int:
    """The size of the last axis that has more than one element."""
    return next((n for n in reversed(dims) if n > 1), 1)
