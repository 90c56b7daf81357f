"""The first k of a long line, by a tournament, which reads the line once and sorts very little of it.

Deal a line into groups, and find the best of each. The first k of the line all lie in the k groups whose best come
first. Finding those is the same problem on a much shorter line; then only their members have to be sorted.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hlow.backends.gpu.emitters import bitonic
from hlow.backends.gpu.emitters.orderings import ByOrigin, Ordering
from hlow.backends.gpu.emitters.strategy import Frame, Job, Strategy, grid_stride, load_all, store_all
from hlow.backends.gpu.emitters.thread_groups import Running
from hlow.codegen.arrays import Buffer
from hlow.codegen.associative import Values
from hlow.codegen.indices import as_index, counting, holds
from hlow.indexing import Index, delinearize
from hlow.indexing.maps import Bound
from hlow.indexing.rounding import ceil_div, power_above
from hlow.ir import Shape
from hlow.ir.dtypes import S32

_LEAST_GROUP, _LARGEST_GROUP = 4, 32
_LARGEST_TILE = 2048  # entrants of 64-bit keys that fit shared memory


def suits(job: Job, ordering: Ordering) -> bool:
    tile = _tile(job, ordering)
    return tile <= min(job.tuning.sort_tile, _LARGEST_TILE) and 2 * tile < ordering.length


def _tile(job: Job, ordering: Ordering) -> int:
    return max(job.tuning.top_k_tile, power_above(_LEAST_GROUP * ordering.kept))


def strategy(job: Job, ordering: Ordering) -> Strategy:
    draw = _Draw(ordering, _tile(job, ordering))
    levels = range(len(draw.lengths))
    phases = [grid_stride(job, ordering.lines * draw.lengths[n], partial(draw.promote, n)) for n in levels[1:]]
    phases += [phase for n in reversed(levels) for phase in bitonic.strategy(job, _Round(draw, n)).phases]
    return Strategy("top-k by tournament", phases, draw.scratch())


class _Draw:
    """Level 0 is the line, and each other level the best of each group of the one below.

    An entrant is a key and its place in the line, so no two tie. Entrant i of a level is in group i modulo the number
    of groups, so that neighbouring threads read neighbouring memory.
    """

    def __init__(self, whole: Ordering, tile: int) -> None:
        self.line, self.group, self.lengths = ByOrigin(whole), min(tile // whole.kept, _LARGEST_GROUP), [whole.length]
        while self.lengths[-1] > tile:
            self.lengths.append(ceil_div(self.lengths[-1], self.group))

    def scratch(self) -> list[Shape]:
        """For each level but the lowest: its keys, its places, and the places of its winners."""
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

    def entrant(self, frame: Frame, level: int, line: Index, i: Index) -> Values:
        """Past the level's end, one that loses to all."""
        k, last = frame.k, self.lengths[level] - 1
        at = line, i.clamp(0, last)
        found = load_all(self.arrays(frame, level)[:2], *at) if level else self.line.read(frame, *at)
        return [k.select(holds(k, [Bound(i, 0, last)]), x, x.dtype.max) for x in found]

    def promote(self, level: int, frame: Frame, number: Index) -> None:
        """Find one of a level's entrants."""
        k, groups = frame.k, self.lengths[level]
        line, group = delinearize(number, (self.line.lines, groups))
        best = Running(k, [k.constant(dtype.max, dtype) for dtype in self.line.dtypes])
        with counting(k, 0, self.group) as member:
            old, new = best.get(), self.entrant(frame, level - 1, line, member * groups + group)
            wins = self.line.precedes(frame, new, old)
            best.set([k.select(wins, x, y) for x, y in zip(new, old)])
        store_all(self.arrays(frame, level)[:2], (line, group), best.get())


class _Round(Ordering):
    """The entrants of one level that can still win: all of the top level, and below it the winning groups' members."""

    def __init__(self, draw: _Draw, level: int) -> None:
        self.draw, self.level, self.is_top = draw, level, level == len(draw.lengths) - 1
        self.lines, self.kept = draw.line.lines, draw.line.kept
        self.length = draw.lengths[level] if self.is_top else self.kept * draw.group
        self.dtypes = self.key_dtypes = draw.line.dtypes

    def read(self, frame: Frame, line: Index, i: Index) -> Values:
        draw, above = self.draw, self.level + 1
        if not self.is_top:
            group = as_index(draw.arrays(frame, above)[2][line, i // draw.group], 0, draw.lengths[0] - 1)
            for groups in draw.lengths[1 : above + 1]:
                group %= groups
            i = i % draw.group * draw.lengths[above] + group
        return draw.entrant(frame, self.level, line, i)

    def write(self, frame: Frame, line: Index, rank: Index, record: Values) -> None:
        if self.level:
            self.draw.arrays(frame, self.level)[2][line, rank] = record[-1]
        else:
            self.draw.line.write(frame, line, rank, record)
