"""Shapes that a code generator easily gets wrong. Each names the mechanism that keeps it fast.

python benchmarks/race.py --modules awkward
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from registry import workload


@workload("loop")
def complex_divide(d):
    """A tiny axis written out, so that the two parts share their work."""
    n = d.size(1 << 19)
    return jnp.divide, *[(d.normal(n) + 1j).astype(np.complex64) for _ in range(2)]


@workload("loop")
def reflected_border(d):
    """Cuts through nested concatenations."""
    return lambda x: jnp.pad(x, 3, "reflect"), d.normal(d.size(1024), d.size(1024))


@workload("loop")
def interior_padding(d):
    """Lanes that share elements, as in the gradient of a strided slice."""
    return lambda x: lax.pad(x, np.float32(0), [(0, 0, 0), (0, 0, 1)]), d.normal(d.size(512), d.size(512))


@workload("reduce")
def middle_axis(d):
    """Sums whose number is no power of two, kept in whole registers."""
    return lambda x: x.sum(1), d.normal(d.size(64), d.size(512), d.size(48))


@workload("reduce")
def all_in_columns(d):
    """Truths kept as integers."""
    return lambda x: (x < 4).all(0), d.normal(d.size(2048), d.size(1024))


@workload("reduce")
def moving_sum(d):
    """Cuts where a window leaves its padding."""
    return lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 32), (1, 1), "SAME"), d.normal(d.size(256), d.size(1024))


@workload("transpose")
def aliasing_rows(d):
    """Whole cache lines written at a time."""
    return jnp.transpose, d.normal(d.size(1024), d.size(1024), dtype=np.float64)


@workload("sort")
def of_bytes(d):
    """Radix sort."""
    return jnp.sort, d.integers(256, d.size(1 << 18), dtype=np.uint8)


@workload("sort")
def nearest_few(d):
    """A sort that is then sliced, as a top-k."""
    return lambda x: jnp.argsort(x)[:, :8], d.normal(d.size(256), d.size(2048))
