"""A loop on tiny state as a persistent kernel: one block does each thunk in turn, with a barrier for each launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hlow.backends.gpu.dialects.thread import ALIGNMENT, Thread
from hlow.backends.gpu.emitters.signature import KernelParameter
from hlow.backends.gpu.emitters.strategy import Frame, Phase, Strategy, striding
from hlow.backends.gpu.tuning import (
    PERSISTENT_MAX_BLOCKS,
    PERSISTENT_MAX_BUFFERS,
    PERSISTENT_MAX_THUNKS,
    PERSISTENT_MIN_THREADS,
    Tuning,
)
from hlow.buffers.thunks import (
    Call,
    Copy,
    Fill,
    For,
    Launch,
    Slice,
    Space,
    Switch,
    Thunk,
    While,
    slices_of,
    walk,
    written_by,
)
from hlow.codegen.arrays import Buffer
from hlow.codegen.elemental import Elemental
from hlow.codegen.indices import counting, lane_indices
from hlow.indexing import ZERO
from hlow.indexing.rounding import power_above, round_up
from hlow.ir import DType, Node, Shape
from hlow.ir.dtypes import PRED, S32, S64, U8, U32
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


class PersistentLoop:
    """`chosen` gives a launch's fusion and strategy, or None if it is not for one of hlow's own kernels."""

    def __init__(
        self, loop: While | For, chosen: Callable[[Launch], tuple[Node, Strategy] | None], tuning: Tuning
    ) -> None:
        self.loop, self.thunks, self.tuning = loop, list(walk([loop])), tuning
        self.chosen = {x: chosen(x) for x in self.thunks if isinstance(x, Launch)}
        self.phases = [phase for x in self.chosen.values() if x for phase in x[1].phases]
        self.block_sizes = {phase.threads for phase in self.phases if not phase.items}
        most = max((phase.items[0] for phase in self.phases if phase.items), default=1)
        enough = min(max(power_above(most), PERSISTENT_MIN_THREADS), tuning.threads)
        self.threads = max(self.block_sizes, default=enough)
        # Scratch slices overlap as they are reused, so they are passed as the one stretch that holds them all.
        used = dict.fromkeys(x for thunk in self.thunks for x in slices_of(thunk) if x.nbytes)
        scratch = [x for x in used if x.space is Space.SCRATCH]
        start = min((x.offset for x in scratch), default=0)
        end = max((x.offset + x.nbytes for x in scratch), default=0)
        self.arena = Slice(round_up(end - start, ALIGNMENT), offset=start)
        self.slices = [self.arena, *[x for x in used if x.space is not Space.SCRATCH]]

    @property
    def is_possible(self) -> bool:
        return (
            len(self.thunks) <= PERSISTENT_MAX_THUNKS
            and len(self.slices) <= PERSISTENT_MAX_BUFFERS
            and len(self.block_sizes) <= 1
            and all(self.chosen.values())
            and all(map(self._is_tiny, self.phases))
            and not any(isinstance(x, Call) for x in self.thunks)
            and all(
                x.destination.nbytes <= 8 * self.tuning.persistent_items
                for x in self.thunks
                if isinstance(x, Copy | Fill)
            )
        )

    def emit(self, thread: Thread) -> list[KernelParameter]:
        written = {x for thunk in self.thunks for x in written_by(thunk)} | {self.arena}
        pointers = {
            x: thread.buffer(x.nbytes, readonly=x not in written, is_exchanged=x in written) for x in self.slices
        }
        with self._staged_arena(thread, pointers[self.arena]) as arena:
            _ThunkEmitter(self, thread, pointers | {self.arena: arena}).thunk(self.loop)
        return [KernelParameter(repr(x), x.nbytes, x in written) for x in self.slices]

    def _is_tiny(self, phase: Phase) -> bool:
        if phase.items:
            return phase.items[0] <= self.tuning.persistent_items
        return phase.blocks * phase.blocks_y <= PERSISTENT_MAX_BLOCKS

    @contextmanager
    def _staged_arena(self, thread: Thread, arena: Pointer) -> Iterator[Pointer]:
        """A small arena is worked on in shared memory, since each thunk waits for the stores of the one before."""
        if not 0 < self.arena.nbytes <= self.tuning.persistent_bytes:
            yield arena
            return
        words = Shape(U32, (self.arena.nbytes // ALIGNMENT, ALIGNMENT // 4))
        in_global, in_shared = Buffer(arena, words, ALIGNMENT), thread.shared(words)
        (lane,) = lane_indices(words.dims[1])
        with striding(thread.k, thread.id, words.dims[0], thread.threads) as i:
            in_shared[i, lane] = in_global[i, lane]
        thread.barrier()
        yield in_shared.pointer
        with striding(thread.k, thread.id, words.dims[0], thread.threads) as i:
            in_global[i, lane] = in_shared[i, lane]


class _ThunkEmitter:
    def __init__(self, loop: PersistentLoop, thread: Thread, pointers: dict[Slice, Pointer]) -> None:
        self.loop, self.thread, self.k, self.pointers = loop, thread, thread.k, pointers

    def buffer(self, each: Slice, shape: Shape, skipped: int = 0) -> Buffer:
        arena = self.loop.arena
        pointer = self.pointers.get(each) or self.pointers[arena].at(max(each.offset - arena.offset, 0) + skipped)
        return Buffer(pointer, shape, ALIGNMENT)

    def sequence(self, thunks: Sequence[Thunk]) -> None:
        for thunk in thunks:
            self.thunk(thunk)

    def thunk(self, thunk: Thunk) -> None:
        k = self.k
        match thunk:
            case Launch():
                self.launch(thunk)
            case Copy() | Fill():
                self.move(thunk)
            case For(count, body):
                with k.loop(k.constant(0, S64), count):
                    self.sequence(body)
            case While(condition, predicate, body):
                with k.repeat() as leave_if:
                    self.sequence(condition)
                    leave_if(~self.read_uniform(predicate, PRED))
                    self.sequence(body)
            case Switch(choice, branches):
                chosen = k.min(self.read_uniform(choice, U32), len(branches) - 1)
                for i, branch in enumerate(branches):
                    with k.when(chosen.eq(i)):
                        self.sequence(branch)

    def read_uniform(self, each: Slice, dtype: DType) -> Value:
        """A scalar that every thread has read before any can overwrite it."""
        value = self.buffer(each, Shape(dtype)).load(ZERO)
        self.thread.barrier()
        return value

    def move(self, thunk: Copy | Fill) -> None:
        nbytes = (thunk.source if isinstance(thunk, Copy) else thunk.destination).nbytes
        shape = Shape(U8, (nbytes,)) if nbytes % 4 else Shape(U32, (nbytes // 4,))
        with striding(self.k, self.thread.id, shape.size, self.thread.threads) as i:
            if isinstance(thunk, Fill):
                value = self.k.constant(thunk.pattern, shape.dtype)
            else:
                value = self.buffer(thunk.source, shape)[i]
            self.buffer(thunk.destination, shape)[i] = value
        self.thread.barrier()

    def launch(self, launch: Launch) -> None:
        k, thread, chosen = self.k, self.thread, self.loop.chosen[launch]
        assert chosen is not None
        fusion, strategy = chosen[0].attrs["calls"], chosen[1]
        for phase in strategy.phases:
            inputs = {x: self.buffer(each, x.shape) for x, each in zip(fusion.parameters, launch.inputs)}
            outputs = [self.buffer(each, x.shape) for x, each in zip(fusion.results, launch.outputs)]
            scratch = [self.buffer(launch.workspace, *x) for x in zip(strategy.scratch, strategy.scratch_offsets)]
            numbers = [k.constant(n, S32) for n in phase.numbers]
            frame = Frame(thread, ZERO, fusion, Elemental(k, inputs), outputs, scratch, numbers)
            if phase.items:
                with striding(k, thread.id, phase.items[0], thread.threads) as number:
                    phase.items[1](frame, number)
                thread.barrier()
                continue
            with counting(k, 0, phase.blocks_y) as block_y, counting(k, 0, phase.blocks) as block:
                phase.emit(replace(frame, block=block, block_y=block_y))
                thread.barrier()
