"""Bitonic networks that sort and merge distinct f64s in registers. Every sort calls the same two functions."""

from __future__ import annotations

from collections.abc import Callable

from hlow.backends.cpu import tuning
from hlow.ir.dtypes import F64, S64
from hlow.ir.records import dataclass
from hlow.llvm import shuffles
from hlow.llvm.builder import Kernel, Variables, kernel_of
from hlow.llvm.pointers import Pointer
from hlow.llvm.target import Target
from hlow.llvm.values import Value


@dataclass(frozen=True)
class BitonicNetworks:
    """Words come in square blocks, of `side` vectors. Offsets and lengths are counted in blocks."""

    side: int

    @staticmethod
    def fitting(target: Target, length: int) -> BitonicNetworks:
        return BitonicNetworks(max(4, target.lanes(F64)) if length >= tuning.BITONIC_LEAST_WIDE_LINE else 4)

    @property
    def block(self) -> int:
        return self.side**2

    def sort_blocks(self, words: Pointer, total: Value) -> None:
        self._call("sort_blocks", self._emit_sort_blocks, words, total)

    def merge(self, source: Pointer, merged: Pointer, width: Value, total: Value) -> None:
        """Merge neighbouring sorted runs of `width`. One word beyond the source is read, and not used."""
        self._call("merge_runs", self._emit_merge, source, merged, width, total)

    def _call(self, name: str, emit: Callable[..., None], *arguments: Value | Pointer) -> None:
        kernel_of(arguments[0]).call_outlined(f"hlow_bitonic{self.block}${name}", emit, *arguments)

    def _emit_sort_blocks(self, k: Kernel, words: Pointer, total: Value) -> None:
        with k.loop(0, total) as i:
            columns = _sorted(self._load(words, i), _merged_in_each_lane)
            self._store(words, i, _sorted(shuffles.transpose(columns), _merged))

    def _emit_merge(self, k: Kernel, source: Pointer, merged: Pointer, width: Value, total: Value) -> None:
        with k.loop(0, total, width * 2) as left:
            self._merge_pair(k, source, merged, left, k.min(left + width, total), k.min(left + width * 2, total))

    def _merge_pair(self, k: Kernel, source: Pointer, merged: Pointer, left: Value, right: Value, end: Value) -> None:
        """Take blocks in the order of their first words; merge each with those held; keep back the upper half."""
        cursors = [k.variable(left), k.variable(right)]

        def take() -> list[Value]:
            a, b = (cursor.get() for cursor in cursors)
            is_left = ((a < right) & ((b >= end) | (self._head(source, a) < self._head(source, b)))).cast(S64)
            cursors[0].set(a + is_left)
            cursors[1].set(b + 1 - is_left)
            return self._load(source, b + ((a - b) & -is_left))  # a select might become a branch, and be mispredicted

        held = Variables(k, take())
        with k.loop(left, end - 1) as place:
            both = _merged(held.get(), take())
            self._store(merged, place, both[: self.side])
            held.set(both[self.side :])
        self._store(merged, end - 1, held.get())

    def _head(self, words: Pointer, i: Value) -> Value:
        return words.at(i * self.block, F64).load(S64)

    def _load(self, words: Pointer, i: Value) -> list[Value]:
        return [words.at(i * self.block, F64).at(row * self.side, F64).load(F64, self.side) for row in range(self.side)]

    def _store(self, words: Pointer, i: Value, rows: list[Value]) -> None:
        for row, x in enumerate(rows):
            words.at(i * self.block, F64).at(row * self.side, F64).store(x)


def _sorted(rows: list[Value], merged: Callable[[list[Value], list[Value]], list[Value]]) -> list[Value]:
    half = len(rows) // 2
    return merged(_sorted(rows[:half], merged), _sorted(rows[half:], merged)) if half else rows


def _merged_in_each_lane(first: list[Value], second: list[Value]) -> list[Value]:
    rows, distance = first + second[::-1], len(first)
    while distance:
        for i in range(len(rows)):
            if not i & distance:
                rows[i], rows[i + distance] = _compare_exchange(rows[i], rows[i + distance])
        distance //= 2
    return rows


def _merged(first: list[Value], second: list[Value]) -> list[Value]:
    """Two sorted runs, each going through the lanes of one vector and on to the next, as one."""
    lanes = first[0].lanes
    rows = _merged_in_each_lane(first, [shuffles.shuffle(x, None, reversed(range(lanes))) for x in second])
    return [x for i in range(0, len(rows), 2) for x in _bitonic_sorted(rows[i], rows[i + 1])]


def _bitonic_sorted(x: Value, y: Value) -> list[Value]:
    """Sort two bitonic vectors. They trade lanes so that each stage compares one whole vector with the other."""
    distances = [1 << level for level in range(x.lanes.bit_length() - 1)]
    for distance in reversed(distances):
        x, y = _compare_exchange(*_traded(x, y, distance))
    for distance in distances:
        x, y = _traded(x, y, distance)
    return [x, y]


def _traded(x: Value, y: Value, distance: int) -> tuple[Value, Value]:
    """Of each two lanes this far apart, in either vector, the first result has the lower and the second the higher."""
    lower = [x.lanes + i - distance if i & distance else i for i in range(x.lanes)]
    return shuffles.shuffle(x, y, lower), shuffles.shuffle(x, y, [i + distance for i in lower])


def lesser(x: Value, y: Value) -> Value:
    return x.kernel.min(x, y) if x.kernel.target.is_x86 else x.kernel.intrinsic("minimum", x, y)


def _greater(x: Value, y: Value) -> Value:
    return x.kernel.max(x, y) if x.kernel.target.is_x86 else x.kernel.intrinsic("maximum", x, y)


def _compare_exchange(x: Value, y: Value) -> tuple[Value, Value]:
    return lesser(x, y), _greater(x, y)
