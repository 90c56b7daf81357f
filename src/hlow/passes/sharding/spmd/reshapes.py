"""Reshapes, whose axes share factors only in part: f32[8] split in 4 is f32[2,4] split in 2 and 2."""

from __future__ import annotations

import math

from hlow.ir import Dims
from hlow.ir.shapes import matching_axes
from hlow.ir.sharding import WHOLE, Sharding


def carried(sharding: Sharding, dims: Dims, new_dims: Dims) -> Sharding:
    """As much of a sharding as has a counterpart in another shape, such that each partition holds the same elements."""
    new = [WHOLE] * len(new_dims)
    for run, new_run in matching_axes(dims, new_dims):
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
