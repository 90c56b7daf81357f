"""Reshapes, whose axes share factors only in part: f32[8] split in 4 is f32[2,4] split in 2 and 2."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hlow.ir import Dims
from hlow.ir.sharding import WHOLE, Sharding


def carried(sharding: Sharding, dims: Dims, new_dims: Dims) -> Sharding:
    """As much of a sharding as has a counterpart in another shape, such that each partition holds the same elements."""
    new = [WHOLE] * len(new_dims)
    for run, new_run in _runs(dims, new_dims):
        if len(run) == len(new_run) == 1:
            new[new_run[0]] = sharding.dims[run[0]]
            continue
        flat = WHOLE  # what splits the run, seen as one axis
        for d in run:
            if dims[d] % sharding.dims[d].size == 0:
                flat *= sharding.dims[d]
            if sharding.dims[d].size != dims[d]:
                break
        for d in new_run:
            parts = math.gcd(new_dims[d], flat.size)
            new[d], flat = flat.major(parts), flat.minor(flat.size // parts)
            if parts != new_dims[d]:
                break
    return sharding._replace(dims=tuple(new))


def surviving(sharding: Sharding, dims: Dims, new_dims: Dims) -> Sharding:
    """The part of a sharding that is `carried` with no loss. Each direction may lose some, so it is a fixed point."""
    back = carried(carried(sharding, dims, new_dims), new_dims, dims)
    return back if back == sharding else surviving(back, dims, new_dims)


def _runs(dims: Dims, new_dims: Dims) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in both shapes. Axes of size 1 are in none."""
    axes, new_axes = (iter([d for d, n in enumerate(each) if n != 1]) for each in (dims, new_dims))
    for first in axes:
        run, new_run = [first], [next(new_axes)]
        while difference := math.prod(dims[d] for d in run) - math.prod(new_dims[d] for d in new_run):
            if difference < 0:
                run.append(next(axes))
            else:
                new_run.append(next(new_axes))
        yield run, new_run
