"""A bottom-up merge sort of indices under any comparator. Whatever that answers, the result is a permutation."""

from __future__ import annotations

from collections.abc import Callable

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.lines import units, vectors
from hlow.backends.cpu.emitters.sort.by_keys import Move, index_type
from hlow.backends.cpu.emitters.strategy import Frame, Phase, Strategy
from hlow.codegen.arrays import Buffer
from hlow.codegen.indices import as_index, value_of
from hlow.indexing import Index
from hlow.indexing.lines import Lines
from hlow.ir import DType, Shape
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.target import Target
from hlow.llvm.values import Value


def sort_by_comparator(
    target: Target, lines: Lines, precedes: Callable[[Frame, Index, Index, Index], Value], move: Move
) -> Strategy:
    n, passes = lines.length, (lines.length - 1).bit_length()
    dtype = index_type(n)

    def emit(frame: Frame) -> None:
        k, halves = frame.k, Buffer(frame.local, Shape(dtype, (2, n)))
        for (line,) in units(frame, lines.count):
            for i in vectors(k, 0, n, n, target.lanes(dtype)):
                halves[0, i] = value_of(k, i, dtype)
            with k.loop(0, passes) as level:
                source, merged = (frame.local.at((side & 1) * n, dtype) for side in (level, level + 1))
                _merge_runs(k, source, merged, 1 << level, n, dtype, lambda i, j: precedes(frame, line, i, j))  # noqa: B023
            for i in vectors(k, 0, n, n, target.lanes(dtype)):
                move(frame, line, as_index(halves[passes % 2, i], 0, n - 1), i)

    phase = Phase(emit, lines.count, n * (passes + 1) * tuning.SORT_COMPARATOR_COST)
    return Strategy("merge sort", [phase], local_bytes=2 * n * dtype.itemsize)


def _merge_runs(
    k: Kernel,
    source: Pointer,
    merged: Pointer,
    width: Value,
    n: int,
    dtype: DType,
    precedes: Callable[[Index, Index], Value],
) -> None:
    with k.loop(0, n, width * 2) as start:
        middle, end = k.min(start + width, n), k.min(start + width * 2, n)
        cursor = k.variable(start)
        with k.loop(start, end) as place:
            a = cursor.get()
            b = middle + place - a
            left, right = (source.at(k.min(i, stop - 1), dtype).load(dtype) for i, stop in ((a, middle), (b, end)))
            overtakes = precedes(as_index(right, 0, n - 1), as_index(left, 0, n - 1))
            takes_left = (a < middle) & ~((b < end) & overtakes)
            merged.at(place, dtype).store(k.select(takes_left, left, right))
            cursor.set(a + takes_left.cast(a.dtype))
