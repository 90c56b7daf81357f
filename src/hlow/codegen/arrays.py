"""Arrays in memory, read and written at symbolic indices. In XLA: IrArray.

How the index varies over the lanes picks the instructions: a scalar access, a contiguous vector, a few of those with a
shuffle or a register transpose, or a gather or a scatter.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from functools import lru_cache
from itertools import pairwise

from hlow.buffers.alignment import ALIGNMENT
from hlow.codegen.indices import EmittedVar, lane_numbers, value_of
from hlow.indexing import Index, linearize
from hlow.indexing.algebra import Atom, Clamp
from hlow.indexing.memo import memoised_by_terms
from hlow.ir import Shape
from hlow.ir.records import NamedTuple, dataclass
from hlow.llvm import shuffles
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value

Offsets = tuple[int, ...]  # of the lanes
LaneRuns = Sequence[tuple[int, int]]  # of neighbouring elements: each one's start and count
_SHORT_ROW = 32  # elements
_LONG_SLIDE = 8  # vectors, of which two may lie across a clamp's ends


@dataclass(frozen=True)
class Buffer:
    """A row-major array. `buffer[i, j]` takes indices or whole numbers, and they must lie within it."""

    pointer: Pointer
    shape: Shape
    align: int = 0  # of the first element, in bytes, if more than an element's size is known
    _tiles: dict[Index, list[Value]] = field(default_factory=dict, init=False, compare=False)  # by their corners
    _addresses: dict[tuple[Index, ...], Pointer] = field(default_factory=dict, init=False, compare=False)

    def __getitem__(self, at: Sequence[Index | int] | Index | int) -> Value:
        return self.load(self.offset_of(at))

    def __setitem__(self, at: Sequence[Index | int] | Index | int, value: Value) -> None:
        self.store(self.offset_of(at), value)

    def offset_of(self, at: Sequence[Index | int] | Index | int) -> Index:
        if isinstance(at, (Index, int)):
            return linearize([Index.of(at)], self.shape.dims)
        return linearize([x if isinstance(x, Index) else Index.of(x) for x in at], self.shape.dims)

    def address(self, offset: Index) -> Pointer:
        """The address at a uniform offset. Each loop adds its own terms, and the constant comes last."""
        if not offset.terms:
            return self.pointer.at(offset.offset, self.shape.dtype)
        parts = _by_loop([offset])
        pointer = self._addresses.get(parts)
        if pointer is None or not pointer.scope.is_open:
            pointer, k = self.pointer, self.pointer.k
            for part in parts:
                pointer = pointer.at(value_of(k, part, k.index_type), self.shape.dtype)
            self._addresses[parts] = pointer
        return pointer.at(offset.offset, self.shape.dtype)

    def load(self, offset: Index) -> Value:
        """The elements at an offset: one scalar if the offset is the same in every lane."""
        if offset.lanes == 1:
            return self._load_run(offset, 1)
        uniform, varying, offsets = _over_lanes([offset])
        uniform += offset.offset
        if offsets is None:
            sliding = self._load_sliding(uniform, varying)
            return self._gather(uniform, varying) if sliding is None else sliding
        if _pitch(offsets) == 1:
            return self._load_run(uniform + offsets[0], len(offsets))
        if side := _tile_side(offsets):
            rows = [self._load_run(uniform + start, side) for start in offsets[:side]]
            return shuffles.join(shuffles.transpose(rows))
        if (column := self._load_column(uniform, offsets)) is not None:
            return column
        register = self.pointer.k.target.lanes(self.shape.dtype)
        runs = self._whole_groups(uniform, offsets, register // 2) or _runs(offsets, gap=register // 2)
        if len(runs) == 1 and runs[0][1] > max(register, len(offsets)) and runs[0][1] % register:
            # An odd number of lanes is loaded in many small pieces; here the last register overlaps its neighbour.
            ((first, count),) = runs
            runs = [(first + min(i, count - register), register) for i in range(0, count, register)]
        parts = [self._load_run(uniform + start, count) for start, count in runs]
        if len(set(offsets)) < len(offsets):
            # At level 0, LLVM 22 aborts if an op that it does lane by lane takes one lane of an odd load twice.
            parts = [x.frozen() if x.lanes & (x.lanes - 1) else x for x in parts]
        covered = [place for start, count in runs for place in range(start, start + count)]
        lane_at = {place: lane for lane, place in enumerate(covered)}
        return shuffles.shuffle(shuffles.join(parts), None, [lane_at[place] for place in offsets])

    def store(self, offset: Index, value: Value) -> None:
        assert value.dtype is self.shape.dtype, f"{value.dtype} is stored in {self.shape}"
        if offset.lanes == 1:
            self._store_run(offset, value.lane(0))
            return
        uniform, varying, offsets = _over_lanes([offset])
        uniform += offset.offset
        if offsets is None:
            self.address(uniform).scatter(value_of(self.pointer.k, varying), value)
            return
        value = value.splat(len(offsets))
        if side := _tile_side(offsets):
            for start, row in zip(offsets, shuffles.transpose(shuffles.split(value, side))):
                self._store_run(uniform + start, row)
            return
        lane_at = {place: lane for lane, place in enumerate(offsets)}
        for start, count in _runs(offsets, gap=1):
            picks = [lane_at[place] for place in range(start, start + count)]
            self._store_run(uniform + start, shuffles.shuffle(value, None, picks))

    def _load_sliding(self, uniform: Index, varying: Index) -> Value | None:
        """Lanes that slide over a clamp's ends, as in a roll by a variable. Only a vector across an end is gathered."""
        k, ((clamp, factor), *others) = self.pointer.k, varying.terms.items()
        if others or not isinstance(clamp, Clamp) or k.target.is_gpu:
            return None
        (low, high), (lanes, start) = clamp.numbers, clamp.inner.partition(lambda atom: atom.lanes > 1)
        room = min(high - low, start.high - start.low)
        if lane_numbers(lanes) is None or room < _LONG_SLIDE * (lanes.high - lanes.low):
            return None
        first, last, place = low - lanes.low, high - lanes.high, value_of(k, start)
        within = self.load(uniform + (start.clamp(first, last) + lanes) * factor)
        end = self.load(uniform + (start + lanes.low).clamp(low, high) * factor)
        is_within = (place >= first) & (place <= last)
        loaded = k.variable(k.select(is_within, within, end.splat(within.lanes)))
        with k.when(~is_within & (place > low - lanes.high) & (place < high - lanes.low), rarely=True):
            loaded.set(self._gather(uniform, varying))
        return loaded.get()

    def _gather(self, uniform: Index, varying: Index) -> Value:
        """If a loop moves only the base, the offsets are taken out of their lanes once, ahead of it."""
        k, dtype = self.pointer.k, self.shape.dtype
        base, offsets = self.address(uniform), value_of(k, varying)
        if offsets.scope.depth >= base.scope.depth or not 1 < offsets.lanes <= k.target.lanes(dtype):
            return base.gather(offsets, dtype)
        gathered = k.poison(dtype, offsets.lanes)
        for i in range(offsets.lanes):
            gathered = gathered.with_lane(i, base.at(offsets.lane(i).cast(k.index_type), dtype).load(dtype))
        return gathered

    def _column(self, uniform: Index, offsets: Offsets) -> tuple[int, int] | None:
        """If the lanes take one element from each of some neighbouring groups, their size and the place in each."""
        pitch = _pitch(offsets)
        if pitch < 2 or self.shape.dims[-1] % pitch or any(n % pitch for n in uniform.terms.values()):
            return None
        return pitch, (uniform.offset + offsets[0]) % pitch

    def _whole_groups(self, uniform: Index, offsets: Offsets, most: int) -> LaneRuns:
        """A run that is whole registers, and serves the groups' other elements too."""
        pitch, place = self._column(uniform, offsets) or (0, 0)
        return [(offsets[0] - place, pitch * len(offsets))] if 0 < pitch <= most else []

    def _load_column(self, uniform: Index, offsets: Offsets) -> Value | None:
        """A column of short rows, by transposing tiles of them; the columns beside it then cost nothing more."""
        side = min(self.pointer.k.target.lanes(self.shape.dtype), 8)
        pitch, column = self._column(uniform, offsets) or (0, 0)
        if not 4 <= side <= pitch <= _SHORT_ROW or len(offsets) % side:
            return None
        if not self.pointer.readonly or self.shape.dims[-1] != pitch:
            return None
        tile_start = min(column - column % side, pitch - side)  # the last tile overlaps its neighbour
        within = column - tile_start
        return shuffles.join([self._tile(uniform + (top - within), pitch, side)[within] for top in offsets[::side]])

    def _tile(self, corner: Index, pitch: int, side: int) -> list[Value]:
        columns = self._tiles.get(corner)
        if columns is None or not columns[0].scope.is_open:
            rows = [self._load_run(corner + i * pitch, side) for i in range(side)]
            columns = self._tiles[corner] = shuffles.transpose(rows)
        return columns

    def _load_run(self, offset: Index, count: int) -> Value:
        return self.address(offset).load(self.shape.dtype, count, align=self._alignment(offset))

    def _store_run(self, offset: Index, value: Value) -> None:
        self.address(offset).store(value, align=self._alignment(offset))

    def _alignment(self, offset: Index) -> int:
        bits = self.align
        if bits:
            for number in (offset.offset, *offset.terms.values()):
                bits |= number * self.shape.dtype.itemsize
        return bits & -bits  # the lowest that is set


@dataclass(frozen=True, kw_only=True)
class Stream(Buffer):
    """An array that is read once, in the order of memory. A vector load prefetches what lies `distance` further on."""

    distance: int  # in bytes

    def _load_run(self, offset: Index, count: int) -> Value:
        if count > 1:
            for line in range(0, count * self.shape.dtype.itemsize, ALIGNMENT):
                self.address(offset).at(self.distance + line).prefetch()
        return super()._load_run(offset, count)


def load_all(arrays: Sequence[Buffer], *at: Index | int) -> list[Value]:
    return [array[at] for array in arrays]


def store_all(arrays: Sequence[Buffer], at: Sequence[Index | int], values: Sequence[Value]) -> None:
    for array, value in zip(arrays, values, strict=True):
        array[at] = value


class _LaneOffsets(NamedTuple):
    uniform: Index  # less the constant
    varying: Index
    offsets: Offsets | None  # `varying` in each lane, if that is known while compiling


@memoised_by_terms
def _over_lanes(at: Sequence[Index]) -> _LaneOffsets:
    varying, uniform = at[0].partition(lambda atom: atom.lanes > 1)
    return _LaneOffsets(uniform - uniform.offset, varying, lane_numbers(varying))


@memoised_by_terms
def _by_loop(at: Sequence[Index]) -> tuple[Index, ...]:
    """The terms that each loop adds, from the outermost in."""
    by_depth: dict[int, dict[Atom, int]] = {}
    for atom, factor in at[0].terms.items():
        depth = max([var.value.scope.depth for var in atom.variables if isinstance(var, EmittedVar)], default=0)
        by_depth.setdefault(depth, {})[atom] = factor
    return tuple([Index(by_depth[depth]) for depth in sorted(by_depth)])


@lru_cache(maxsize=1024)
def _pitch(offsets: Offsets) -> int:
    """The distance from each lane's offset to the next, or 0 if that varies."""
    steps = {after - before for before, after in pairwise(offsets)}
    return steps.pop() if len(steps) == 1 else 0


@lru_cache(maxsize=1024)
def _runs(offsets: Offsets, gap: int) -> LaneRuns:
    """Cover the offsets, breaking where neighbours are more than `gap` apart."""
    runs: list[tuple[int, int]] = []
    for place in sorted(set(offsets)):
        if runs and place - (runs[-1][0] + runs[-1][1]) < max(gap, 1):
            runs[-1] = runs[-1][0], place - runs[-1][0] + 1
        else:
            runs.append((place, 1))
    return runs


@lru_cache(maxsize=1024)
def _tile_side(offsets: Offsets) -> int:
    """The side of a square tile whose columns are neighbours in memory, if the lanes form one; else 0."""
    side = 1 << (len(offsets).bit_length() // 2)
    if side < 4 or side * side != len(offsets):
        return 0
    apart = all(after - before >= side for before, after in pairwise(sorted(offsets[:side])))
    return side if apart and all(x == offsets[i % side] + i // side for i, x in enumerate(offsets)) else 0
