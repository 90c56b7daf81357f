"""Strided views, as NumPy has. An op that only moves elements makes a new view, and takes no step."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from hlow.ir import Dims, Node, Op
from hlow.ir.records import NamedTuple
from hlow.ir.shapes import strides_of

STRIDED = frozenset({Op.BROADCAST, Op.TRANSPOSE, Op.REVERSE, Op.SLICE})


class Block:
    """Some of one of a program's memories. A block of scratch is given its offset last."""

    __slots__ = ("memory", "nbytes", "offset")

    def __init__(self, memory: int, offset: int = 0, nbytes: int = 0) -> None:
        self.memory, self.offset, self.nbytes = memory, offset, nbytes


class View(NamedTuple):
    block: Block
    offset: int  # in bytes, as the strides are
    itemsize: int
    dims: Dims
    strides: Dims  # 0 along an axis of size 1

    @staticmethod
    def whole(block: Block, itemsize: int, dims: Dims) -> View:
        return View(block, 0, itemsize, dims, _row_major(itemsize, dims))

    @property
    def is_contiguous(self) -> bool:
        return self.strides == _row_major(self.itemsize, self.dims)

    @property
    def is_uniform(self) -> bool:
        """Whether it is one element, everywhere."""
        return not any(self.strides)

    def strided(self, dims: Dims, strides: Iterable[int], offset: int = 0) -> View:
        kept = tuple([stride if n > 1 else 0 for n, stride in zip(dims, strides)])
        return View(self.block, self.offset + offset, self.itemsize, dims, kept)

    def broadcast(self, dims: Dims, axes: Iterable[int] = ()) -> View:
        strides = [0] * len(dims)
        for axis, stride in zip(axes, self.strides):
            strides[axis] = stride
        return View(self.block, self.offset, self.itemsize, dims, tuple(strides))

    def window(self, starts: Iterable[int], dims: Dims, steps: Iterable[int] | None = None) -> View:
        offset = sum([start * stride for start, stride in zip(starts, self.strides)])
        strides = self.strides if steps is None else [step * stride for step, stride in zip(steps, self.strides)]
        return self.strided(dims, strides, offset)

    def reshaped(self, dims: Dims) -> View | None:
        """None if the elements must be copied first."""
        if self.is_contiguous:
            return View(self.block, self.offset, self.itemsize, dims, _row_major(self.itemsize, dims))
        if [n for n in dims if n != 1] != [n for n in self.dims if n != 1]:
            return None
        strides = (stride for n, stride in zip(self.dims, self.strides) if n != 1)
        return self.strided(dims, [0 if n == 1 else next(strides) for n in dims])

    def moved_by(self, node: Node) -> View:
        """The result of one of `STRIDED`."""
        if node.op is Op.SLICE:
            ranges = node.attrs["slice"]
            return self.window([start for start, _, _ in ranges], node.dims, [step for _, _, step in ranges])
        axes = node.attrs["dimensions"]
        if node.op is Op.BROADCAST:
            return self.broadcast(node.dims, axes)
        if node.op is Op.TRANSPOSE:
            return self.strided(node.dims, [self.strides[d] for d in axes])
        starts = [n - 1 if d in axes else 0 for d, n in enumerate(self.dims)]
        return self.window(starts, self.dims, [-1 if d in axes else 1 for d in range(len(self.dims))])


class Loop(NamedTuple):
    trips: int
    strides: Sequence[int]  # of each view


def loops_over(views: Sequence[View]) -> list[Loop]:
    """The fewest loops that go through views of equal sizes in row-major order: at least one, the outermost first."""
    dims = views[0].dims
    if math.prod(dims) == 1:
        return [Loop(1, [view.itemsize for view in views])]
    loops: list[Loop] = []
    for n, strides in zip(dims, zip(*[view.strides for view in views])):
        if loops and loops[-1].strides == tuple([n * stride for stride in strides]):
            loops[-1] = Loop(loops[-1].trips * n, strides)
        elif n > 1:
            loops.append(Loop(n, strides))
    return loops


@functools.lru_cache(1024)
def _row_major(itemsize: int, dims: Dims) -> Dims:
    return tuple([stride * itemsize if n > 1 else 0 for n, stride in zip(dims, strides_of(dims))])
