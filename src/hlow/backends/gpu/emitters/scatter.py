"""The scatter emitter, into outputs that already hold its operands. In XLA: ScatterFusion.

Updates that cannot collide are plain stores, and those that one commutative op combines are atomics. Any others must
meet in their own order: a few are taken in turn, and many are sorted into `segments`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from hlow.analysis.reducers import monoid_ops
from hlow.backends.gpu.emitters import segments
from hlow.backends.gpu.emitters.atomics import combine_atomically
from hlow.backends.gpu.emitters.loop import over_elements
from hlow.backends.gpu.emitters.strategy import Frame, Job, Phase, Strategy, grid_stride, row_length, striding
from hlow.backends.gpu.emitters.updates import Update, Updates, load_outputs, store_outputs
from hlow.backends.gpu.tuning import SERIAL_SCATTER_UPDATES
from hlow.codegen.arrays import Buffer
from hlow.codegen.indices import counting, holds
from hlow.indexing import Index, delinearize
from hlow.indexing.maps import Bound
from hlow.indexing.rounding import ceil_div
from hlow.ir import Node, Op, build
from hlow.ir.records import dataclass


def strategy(job: Job, hero: Node) -> Strategy:
    updates = Updates(hero)
    ops = monoid_ops(updates.combiner)
    is_exact = not any(x.dtype.is_float for x in updates.updates)
    if not updates.may_collide:
        lanes = row_length(updates.window_sizes)
        return Strategy("scatter", [over_elements(job, updates.sizes, partial(_disjoint, updates), lanes)])
    if ops and (is_exact or (updates.length > SERIAL_SCATTER_UPDATES and not job.options.deterministic)):
        atomics = _Atomics(updates, ops, job.tuning.scatter_batch if updates.count > job.target.wave else 1)
        if histogram := _histogram(job, atomics):
            return Strategy("histogram", [replace(histogram, is_deterministic=is_exact)])
        phase = grid_stride(job, atomics.batches, lambda frame, number: atomics.emit(frame, number, frame.outputs))
        return Strategy("scatter with atomics", [replace(phase, is_deterministic=is_exact)])
    if updates.length <= SERIAL_SCATTER_UPDATES:
        return Strategy(
            "scatter in turn", [grid_stride(job, updates.lines * updates.width, partial(_in_turn, updates))]
        )
    return segments.strategy(job, updates)


def _apply(updates: Updates, frame: Frame, update: Update) -> None:
    values = updates.values(frame, update)
    with frame.k.when(update.is_inside):
        store_outputs(frame, update.offset, updates.combine(frame, load_outputs(frame, update.offset), values))


def _disjoint(updates: Updates, frame: Frame, number: Index) -> None:
    _apply(updates, frame, updates.numbered(frame, number))


def _in_turn(updates: Updates, frame: Frame, number: Index) -> None:
    line, column = delinearize(number, (updates.lines, updates.width))
    with counting(frame.k, 0, updates.length) as i:
        _apply(updates, frame, updates.at(frame, line, i, column))


@dataclass(frozen=True)
class _Atomics:
    """A thread loads a batch of updates at once. They lie far apart, so that a warp's atomics coalesce."""

    updates: Updates
    ops: Sequence[Op]
    batch: int

    @property
    def batches(self) -> int:
        return ceil_div(self.updates.count, self.batch)

    def emit(self, frame: Frame, batch: Index, outputs: Sequence[Buffer]) -> None:
        last, numbers = self.updates.count - 1, [batch + n * self.batches for n in range(self.batch)]
        updates = [self.updates.numbered(frame, number.clamp(0, last)) for number in numbers]
        for number, update, values in zip(numbers, updates, [self.updates.values(frame, x) for x in updates]):
            with frame.k.when(update.is_inside & holds(frame.k, [Bound(number, 0, last)])):
                for output, op, value in zip(outputs, self.ops, values):
                    combine_atomically(frame.thread, output, update.offset, op, value)


def _histogram(job: Job, atomics: _Atomics) -> Phase | None:
    """Where many updates crowd into few bins, each block privatises the bins in shared memory."""
    shapes, threads = [x.shape for x in job.fusion.results], job.tuning.threads
    bins, nbytes = shapes[0].size, sum(x.nbytes for x in shapes)
    blocks = min(atomics.updates.count // (job.tuning.bin_updates * max(bins, threads)), job.target.wave // threads)
    if not blocks or nbytes > job.tuning.bin_bytes or any(x.dtype.bits < 32 for x in shapes):
        return None

    def emit(frame: Frame) -> None:
        k, thread = frame.k, frame.thread
        private = [thread.shared(shape) for shape in shapes]
        with striding(k, thread.id, bins, threads) as i:
            for array, op, shape in zip(private, atomics.ops, shapes):
                array.store(i, k.constant(build.identity_of(op, shape.dtype), shape.dtype))
        thread.barrier()
        with frame.items(atomics.batches) as batch:
            atomics.emit(frame, batch, private)
        thread.barrier()
        with striding(k, thread.id, bins, threads) as i:
            for output, op, array in zip(frame.outputs, atomics.ops, private):
                combine_atomically(thread, output, i, op, array.load(i))

    return Phase(emit, threads, blocks)
