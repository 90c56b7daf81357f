"""Top-k by a tournament, which reads a long line once and sorts very little of it.

Partition a line into groups, and find the best of each. The first k of the line all lie in the k groups whose best come
first. Finding those is the same problem on a much shorter line; then only their members have to be sorted.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hlow.backends.gpu.emitters import bitonic
from hlow.backends.gpu.emitters.orderings import ByOrigin, Ordering
from hlow.backends.gpu.emitters.strategy import Frame, Job, Strategy, grid_stride
from hlow.backends.gpu.tuning import TOP_K_MAX_GROUP, TOP_K_MIN_GROUP
from hlow.codegen.arrays import Buffer, load_all, store_all
from hlow.codegen.associative import Values
from hlow.codegen.indices import as_index, counting, holds
from hlow.indexing import Index, delinearize
from hlow.indexing.maps import Bound
from hlow.indexing.rounding import ceil_div, power_above
from hlow.ir import Shape
from hlow.ir.dtypes import S32
from hlow.llvm.builder import Variables

_LARGEST_TILE = 2048  # candidates of 64-bit keys that fit shared memory


def suits(job: Job, ordering: Ordering) -> bool:
    tile = _tile(job, ordering)
    return tile <= min(job.tuning.sort_tile, _LARGEST_TILE) and 2 * tile < ordering.length


def _tile(job: Job, ordering: Ordering) -> int:
    return max(job.tuning.top_k_tile, power_above(TOP_K_MIN_GROUP * ordering.kept))


def strategy(job: Job, ordering: Ordering) -> Strategy:
    tournament = _Tournament(ordering, _tile(job, ordering))
    levels = range(len(tournament.lengths))
    phases = [
        grid_stride(job, ordering.lines * length, partial(tournament.promote, level))
        for level, length in enumerate(tournament.lengths[1:], start=1)
    ]
    phases += [phase for n in reversed(levels) for phase in bitonic.strategy(job, _Round(tournament, n)).phases]
    return Strategy("top-k by tournament", phases, tournament.scratch())


class _Tournament:
    """Level 0 is the line, and each other level the best of each group of the one below.

    A candidate is a key and its index in the line, so no two tie. Candidate i of a level is in group i modulo the
    number of groups, so that reads coalesce.
    """

    def __init__(self, whole: Ordering, tile: int) -> None:
        self.line = ByOrigin(whole)
        self.group = min(tile // whole.kept, TOP_K_MAX_GROUP)
        self.lengths = [whole.length]
        while self.lengths[-1] > tile:
            self.lengths.append(ceil_div(self.lengths[-1], self.group))

    def scratch(self) -> list[Shape]:
        """For each level but the lowest: its keys, its indices, and the indices of its winners."""
        line = self.line
        return [
            shape
            for n in self.lengths[1:]
            for shape in (
                *[Shape(dtype, (line.lines, n)) for dtype in line.dtypes],
                Shape(S32, (line.lines, line.kept)),
            )
        ]

    def arrays(self, frame: Frame, level: int) -> Sequence[Buffer]:
        return frame.scratch[3 * level - 3 : 3 * level]

    def candidate(self, frame: Frame, level: int, line: Index, i: Index) -> Values:
        """Past the level's end, one that loses to all."""
        k, last = frame.k, self.lengths[level] - 1
        at = line, i.clamp(0, last)
        found = load_all(self.arrays(frame, level)[:2], *at) if level else self.line.read(frame, *at)
        return [k.select(holds(k, [Bound(i, 0, last)]), x, x.dtype.max) for x in found]

    def promote(self, level: int, frame: Frame, number: Index) -> None:
        """Find one of a level's candidates."""
        k, groups = frame.k, self.lengths[level]
        line, group = delinearize(number, (self.line.lines, groups))
        best = Variables(k, [k.constant(dtype.max, dtype) for dtype in self.line.dtypes])
        with counting(k, 0, self.group) as member:
            old, new = best.get(), self.candidate(frame, level - 1, line, member * groups + group)
            wins = self.line.precedes(frame, new, old)
            best.set([k.select(wins, x, y) for x, y in zip(new, old)])
        store_all(self.arrays(frame, level)[:2], (line, group), best.get())


class _Round(Ordering):
    """A level's candidates that can still win: all of the top level, and below it the winning groups' members."""

    def __init__(self, tournament: _Tournament, level: int) -> None:
        self.tournament, self.level = tournament, level
        self.is_top = level == len(tournament.lengths) - 1
        self.lines, self.kept = tournament.line.lines, tournament.line.kept
        self.length = tournament.lengths[level] if self.is_top else self.kept * tournament.group
        self.dtypes = self.key_dtypes = tournament.line.dtypes

    def read(self, frame: Frame, line: Index, i: Index) -> Values:
        tournament, above = self.tournament, self.level + 1
        if not self.is_top:
            winner = tournament.arrays(frame, above)[2][line, i // tournament.group]
            group = as_index(winner, 0, tournament.lengths[0] - 1)
            for groups in tournament.lengths[1 : above + 1]:
                group %= groups
            i = i % tournament.group * tournament.lengths[above] + group
        return tournament.candidate(frame, self.level, line, i)

    def write(self, frame: Frame, line: Index, rank: Index, record: Values) -> None:
        if self.level:
            self.tournament.arrays(frame, self.level)[2][line, rank] = record[-1]
        else:
            self.tournament.line.write(frame, line, rank, record)
