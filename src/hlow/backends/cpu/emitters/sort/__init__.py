"""Stable sort. Each line's order is found first, as indices, and the operands are gathered in it. In XLA: SortThunk.

A comparator that only compares keys goes to `by_keys`, which takes a radix sort or a merge sort on bitonic networks.
"""

from __future__ import annotations

from hlow.analysis.sort_keys import sort_keys
from hlow.backends.cpu.emitters.sort.by_comparator import sort_by_comparator
from hlow.backends.cpu.emitters.sort.by_keys import KeySort
from hlow.backends.cpu.emitters.strategy import Frame, Job, Strategy
from hlow.codegen.arrays import store_all
from hlow.codegen.sorting import sortable
from hlow.indexing import Index
from hlow.indexing.lines import Lines
from hlow.ir import Node
from hlow.llvm.values import Value


def strategy(job: Job, hero: Node) -> Strategy:
    operands, comparator = hero.operands, hero.attrs["to_apply"]
    lines = Lines(operands[0].dims, hero.attrs["dimensions"][0])

    def read(frame: Frame, line: Index, i: Index) -> list[Value]:
        return [frame.element(operand, lines.index(line, i)) for operand in operands]

    def move(frame: Frame, line: Index, source: Index, destination: Index) -> None:
        store_all(frame.outputs, lines.index(line, destination), read(frame, line, source))

    def precedes(frame: Frame, line: Index, i: Index, j: Index) -> Value:
        pairs = zip(read(frame, line, i), read(frame, line, j))
        return frame.element.call(comparator, [value for pair in pairs for value in pair])[0]

    keys = sort_keys(comparator)
    if keys is None:
        return sort_by_comparator(job.target, lines, precedes, move)

    def read_keys(frame: Frame, line: Index, i: Index) -> list[Value]:
        elements = read(frame, line, i)
        return [sortable(frame.element.call(key.function, elements)[0], key.is_descending) for key in keys]

    dtypes = [key.function.root.dtype for key in keys]
    return KeySort(job, lines, dtypes, read_keys, move, kept=lines.length).strategy()
