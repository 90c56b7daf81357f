"""Loops over a phase's units of work, and vector loops with a remainder along a line of an array."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hlow.backends.cpu.emitters.strategy import Frame
from hlow.codegen.indices import between, lane_indices
from hlow.indexing import Index, MultiIndex, delinearize
from hlow.llvm.builder import Kernel
from hlow.llvm.values import Value


def units(frame: Frame, *counts: int) -> Iterator[MultiIndex]:
    """Loop over a frame's units, as indices in a grid of these sizes."""
    with between(frame.k, frame.begin, frame.end, math.prod(counts)) as unit:
        yield delinearize(unit, counts)


def vectors(k: Kernel, start: Value | int, stop: Value | int, length: int, lanes: int) -> Iterator[Index]:
    """Loop over the indices below `length` from `start` to `stop`, a vector at a time.

    Both are multiples of `lanes`, unless `stop` is `length` or more. The caller's body is emitted once for whole
    vectors, and once more for a narrower last one.
    """
    whole, rest = divmod(length, lanes)
    if whole:
        last = min(stop // lanes, whole) if isinstance(stop, int) else k.min(stop // lanes, whole)
        with between(k, start // lanes, last, whole) as vector:
            yield vector * lanes + lane_indices(lanes)[0]
    if rest:
        with k.when((k.as_value(stop, k.index_type) >= length) & (k.as_value(start, k.index_type) < length)):
            yield lane_indices(rest)[0] + whole * lanes
