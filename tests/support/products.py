"""Dots and convolutions, spelled briefly, and operands whose products are exact in any order."""

import numpy as np

from hlow.ir import Op, Shape, make
from hlow.ir.attributes import ConvAxes, WindowAxis


def einsum(spec, x, y, dtype=None):
    """A dot by its operands' labels, such as "bmk,bkn": "b" and "c" are batch axes; other shared ones are summed."""
    left, right = spec.split(",")
    batch = [a for a in left if a in right and a in "bc"]
    summed = [a for a in left if a in right and a not in batch]
    sizes = dict(zip(left + right, x.dims + y.dims))
    dims = [sizes[a] for a in batch + [a for a in left + right if a not in batch + summed]]
    axes = {
        f"{side}_{role}_dims": tuple(map(labels.index, chosen))
        for side, labels in (("lhs", left), ("rhs", right))
        for role, chosen in (("batch", batch), ("contracting", summed))
    }
    return make(Op.DOT, x, y, shape=Shape(dtype or x.dtype, dims), **axes)


def shapes_for(spec, dtype, **sizes):
    return [Shape(dtype, [sizes[a] for a in labels]) for labels in spec.split(",")]


def random_convolution(rng, dtype, result):
    """The operands' shapes, and a function that convolves them: any layout, window and grouping."""
    pick = lambda *choices: choices[rng.integers(len(choices))]  # noqa: E731
    rank, groups, by_batch = pick(0, 1, 1, 2, 2, 2, 3), pick(1, 1, 2, 9), pick(False, True)
    batch, inputs, outputs = pick(1, 2, 5), pick(1, 1, 3, 9, 16), pick(1, 1, 2, 4, 19)
    window, lengths = [], []
    while len(window) < rank:
        size, length = pick(1, 2, 3), pick(2, 5, 7 if rank == 3 else 21)
        w = WindowAxis(
            size, pick(1, 1, 2), pick(0, 1, 2, -1), pick(0, 1, -1), pick(1, 1, 2, 3), pick(1, 1, 2), pick(False, True)
        )
        if w.positions(length):
            window.append(w)
            lengths.append(length)
    sizes = (
        [batch * groups, inputs, *lengths] if by_batch else [batch, inputs * groups, *lengths],
        [inputs, outputs * groups, *[w.size for w in window]],
        [batch, outputs * groups, *[w.positions(n) for w, n in zip(window, lengths)]],
    )
    places = [rng.permutation(rank + 2).tolist() for _ in sizes]
    x, kernel, out = ([each[place.index(d)] for d in range(rank + 2)] for each, place in zip(sizes, places))
    attrs = {
        "window": tuple(window),
        "dim_labels": ConvAxes(*[part for place in places for part in (place[0], place[1], tuple(place[2:]))]),
        "batch_group_count" if by_batch else "feature_group_count": groups,
    }
    shapes = [Shape(dtype, x), Shape(dtype, kernel)]
    return shapes, lambda x, kernel: make(Op.CONVOLUTION, x, kernel, shape=Shape(result, out), **attrs)


def operands_for(computation, seed=0):
    """Small whole numbers for floats, and the whole range for integers: so results must match exactly."""
    rng, arrays = np.random.default_rng(seed), []
    for shape in computation.parameter_shapes:
        dtype = shape.dtype
        if dtype.is_integer:
            values = rng.integers(dtype.min, dtype.max, shape.dims, np.int64 if dtype.is_signed else np.uint64, True)
        else:
            values = rng.integers(-3, 4, shape.dims) if dtype.is_float else rng.random(shape.dims) < 0.15
        arrays.append(np.asarray(values).astype(dtype.numpy))
    return arrays


def with_specials(arrays, seed=0):
    """In turn the first, the second and both of two operands get an infinity of each sign and a NaN."""
    rng, arrays = np.random.default_rng(seed), [x.copy() for x in arrays]
    for x in (arrays[:1], arrays[1:], arrays)[seed % 3]:
        values = [np.inf, -np.inf, np.nan][: (x.size + 7) // 8]
        x.flat[rng.integers(max(x.size, 1), size=len(values))] = values
    return arrays
