"""A loop on tiny state as one kernel. One block does each thunk in turn, with a barrier in place of each launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hlow.backends.gpu.dialects import ALIGNMENT, Thread
from hlow.backends.gpu.emitters.signature import Parameter
from hlow.backends.gpu.emitters.strategy import Frame, Phase, Strategy, striding
from hlow.backends.gpu.tuning import Tuning
from hlow.buffers.thunks import Call, Copy, Fill, For, Launch, Slice, Space, Switch, Thunk, While, slices_of, walk
from hlow.codegen.arrays import Buffer
from hlow.codegen.elemental import Elemental
from hlow.codegen.indices import counting, lane_indices
from hlow.indexing import ZERO
from hlow.indexing.rounding import power_above, round_up
from hlow.ir import DType, Node, Shape
from hlow.ir.dtypes import PRED, S32, S64, U8, U32
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value

_MOST_THUNKS, _MOST_BUFFERS = 64, 64
_LEAST_THREADS = 32  # fewer would be no quicker, and would copy the arena more slowly
_MOST_BLOCKS = 8  # of a kernel whose threads work together, which this one block takes in turn


class ResidentLoop:
    """`chosen` gives a launch's fusion and strategy, or None if it is not for one of hlow's own kernels."""

    def __init__(
        self, loop: While | For, chosen: Callable[[Launch], tuple[Node, Strategy] | None], tuning: Tuning
    ) -> None:
        self.loop, self.thunks, self.tuning = loop, list(walk([loop])), tuning
        self.chosen = {x: chosen(x) for x in self.thunks if isinstance(x, Launch)}
        self.phases = [phase for x in self.chosen.values() if x for phase in x[1].phases]
        self.team_sizes = {phase.threads for phase in self.phases if not phase.items}
        most = max((phase.items[0] for phase in self.phases if phase.items), default=1)
        self.threads = max(self.team_sizes, default=min(max(power_above(most), _LEAST_THREADS), tuning.threads))
        # Scratch slices overlap as they are reused, so they are passed as the one stretch that holds them all.
        used = dict.fromkeys(x for thunk in self.thunks for x in slices_of(thunk) if x.nbytes)
        scratch = [x for x in used if x.space is Space.SCRATCH]
        start = min((x.offset for x in scratch), default=0)
        self.arena = Slice(
            round_up(max((x.offset + x.nbytes for x in scratch), default=0) - start, ALIGNMENT), offset=start
        )
        self.slices = [self.arena, *[x for x in used if x.space is not Space.SCRATCH]]

    @property
    def is_possible(self) -> bool:
        return (
            len(self.thunks) <= _MOST_THUNKS
            and len(self.slices) <= _MOST_BUFFERS
            and len(self.team_sizes) <= 1
            and all(self.chosen.values())
            and all(map(self._is_tiny, self.phases))
            and not any(isinstance(x, Call) for x in self.thunks)
            and all(
                x.destination.nbytes <= 8 * self.tuning.resident_items
                for x in self.thunks
                if isinstance(x, Copy | Fill)
            )
        )

    def emit(self, thread: Thread) -> list[Parameter]:
        written = {x for thunk in self.thunks for x in _written_by(thunk)} | {self.arena}
        pointers = {
            x: thread.buffer(x.nbytes, readonly=x not in written, is_exchanged=x in written) for x in self.slices
        }
        with self._near_arena(thread, pointers[self.arena]) as arena:
            _Emitter(self, thread, pointers | {self.arena: arena}).thunk(self.loop)
        return [Parameter(repr(x), x.nbytes, x in written) for x in self.slices]

    def _is_tiny(self, phase: Phase) -> bool:
        if phase.items:
            return phase.items[0] <= self.tuning.resident_items
        return phase.blocks * phase.groups <= _MOST_BLOCKS

    @contextmanager
    def _near_arena(self, thread: Thread, arena: Pointer) -> Iterator[Pointer]:
        """A small arena is worked on in shared memory, since each thunk waits for the stores of the one before."""
        if not 0 < self.arena.nbytes <= self.tuning.resident_bytes:
            yield arena
            return
        words = Shape(U32, (self.arena.nbytes // ALIGNMENT, ALIGNMENT // 4))
        far, near, (lane,) = Buffer(arena, words, ALIGNMENT), thread.shared(words), lane_indices(words.dims[1])
        with striding(thread.k, thread.id, words.dims[0], thread.threads) as i:
            near[i, lane] = far[i, lane]
        thread.barrier()
        yield near.pointer
        with striding(thread.k, thread.id, words.dims[0], thread.threads) as i:
            far[i, lane] = near[i, lane]


def _written_by(thunk: Thunk) -> list[Slice]:
    return thunk.outputs if isinstance(thunk, Launch) else [thunk.destination] if isinstance(thunk, Copy | Fill) else []


class _Emitter:
    def __init__(self, loop: ResidentLoop, thread: Thread, pointers: dict[Slice, Pointer]) -> None:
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
                    leave_if(~self.agreed(predicate, PRED))
                    self.sequence(body)
            case Switch(choice, branches):
                chosen = k.min(self.agreed(choice, U32), len(branches) - 1)
                for i, branch in enumerate(branches):
                    with k.when(chosen.eq(i)):
                        self.sequence(branch)

    def agreed(self, each: Slice, dtype: DType) -> Value:
        """A scalar that every thread has read before any can overwrite it."""
        value = self.buffer(each, Shape(dtype)).load(ZERO)
        self.thread.barrier()
        return value

    def move(self, thunk: Copy | Fill) -> None:
        nbytes = (thunk.source if isinstance(thunk, Copy) else thunk.destination).nbytes
        shape = Shape(U8, (nbytes,)) if nbytes % 4 else Shape(U32, (nbytes // 4,))
        with striding(self.k, self.thread.id, shape.size, self.thread.threads) as i:
            value = (
                self.k.constant(thunk.pattern, shape.dtype)
                if isinstance(thunk, Fill)
                else self.buffer(thunk.source, shape)[i]
            )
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
            with counting(k, 0, phase.groups) as group, counting(k, 0, phase.blocks) as block:
                phase.emit(replace(frame, block=block, group=group))
                thread.barrier()
