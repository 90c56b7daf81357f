"""A program for each kind of kernel on an array of over 2^31 bytes, and what its result must be.

Element i of the argument is i % 251, so an index that wraps reads another value. A result is compared at its ends, on
both sides of element 2^31, and at random places.
"""

import math
from typing import NamedTuple

import numpy as np

import hlow

PERIOD = 251
ROWS, COLUMNS = 32_800, 65_537
SIZE = ROWS * COLUMNS
MATRIX, VECTOR = (ROWS, COLUMNS), (SIZE,)
FAR = SIZE - 1000
PLACES = np.array([3, 2**31 - 1, 2**31, 2**31 + 77, SIZE - 1])
CORNERS = np.array([[0, 5], [ROWS - 9, 7], [ROWS - 1, COLUMNS - 1]], np.int32)


class Case(NamedTuple):
    dims: tuple  # of the argument
    make: object  # takes a builder, the argument and the others
    wanted: object  # takes the result's indices, an array for each axis
    others: tuple = ()

    def module(self):
        b = hlow.Builder()
        others = [(x.dtype, x.shape) for x in self.others]
        return b.build(self.make(b, *[b.parameter(*each) for each in [("u8", self.dims), *others]]))

    def is_right(self, result):
        places = [0, 1, 2**31 - 1, 2**31, 2**31 + 1, FAR - 1, FAR, *PLACES, *(CORNERS @ [COLUMNS, 1]), result.size - 1]
        rng = np.random.default_rng(0)
        places += [*rng.integers(0, result.size, 200), *(result.size - 1 - rng.integers(0, SIZE - 2**31, 200))]
        at = np.unravel_index([i for i in places if 0 <= i < result.size], result.shape or (1,))
        return np.array_equal(np.atleast_1d(result)[at], np.asarray(self.wanted(*at)).astype(result.dtype))


def argument():
    return np.tile(np.arange(PERIOD, dtype=np.uint8), math.ceil(SIZE / PERIOD))[:SIZE]


def _at(row, column=None):
    return (row if column is None else row * COLUMNS + column) % PERIOD


def _sum_below(end):
    periods, rest = np.divmod(end, PERIOD)
    return periods * (PERIOD * (PERIOD - 1) // 2) + rest * (rest - 1) // 2


def _row_sum(row, length=COLUMNS):
    return _sum_below(row * COLUMNS + length) - _sum_below(row * COLUMNS)


def _column_sum(columns, lengths=ROWS):
    return np.array([_at(np.arange(n), column).sum() for column, n in np.broadcast(columns, lengths)])


def _sum(b, x, axis):
    return b.reduce(b.convert(x, dtype="s64"), 0, dimensions=[axis], to_apply=b.add)


def _running_sum(b, x, axis):
    window = [(n, 1, n - 1, 0) if d == axis else (1,) for d, n in enumerate(x.dims)]
    return b.reduce_window(x, 0, window=window, to_apply=b.add)


def _gather(b, x, indices):
    axes = list(range(len(x.dims)))
    attrs = {"collapsed_slice_dims": axes, "start_index_map": axes, "slice_sizes": [1] * len(axes)}
    return b.gather(x, indices, offset_dims=[], index_vector_dim=1, **attrs)


def _scatter(b, x, indices):
    axes, ones = list(range(len(x.dims))), np.ones(indices.dims[0], np.uint8)
    attrs = {"inserted_window_dims": axes, "scatter_dims_to_operand_dims": axes}
    return b.scatter(x, indices, ones, update_window_dims=[], index_vector_dim=1, to_apply=b.add, **attrs)


def _product(b, x, y, axes):
    return b.dot(x, y, lhs_contracting_dims=axes[:1], rhs_contracting_dims=axes[1:], dtype="s32")


def _floats(b, x):
    return b.convert(x, dtype="f32")


def _element(b, values):
    return b.get_tuple_element(values, index=0)


_ROW_ONES, _FAR = np.ones((COLUMNS, 2), np.uint8), np.array(FAR)

CASES = {
    "loop": Case(VECTOR, lambda b, x: x + 1, lambda i: _at(i) + 1),
    "reverse": Case(MATRIX, lambda b, x: b.reverse(x, dimensions=[0]), lambda i, j: _at(ROWS - 1 - i, j)),
    "transpose": Case(MATRIX, lambda b, x: b.transpose(x, dimensions=[1, 0]), lambda i, j: _at(j, i)),
    "reshaped transpose": Case(
        MATRIX,
        lambda b, x: b.reshape(b.transpose(x, dimensions=[1, 0]), dims=VECTOR) + 1,
        lambda i: _at(i % ROWS, i // ROWS) + 1,
    ),
    "strided slice": Case(VECTOR, lambda b, x: b.slice(x, slice=[(5, SIZE, 99_991)]), lambda i: _at(5 + i * 99_991)),
    "iota": Case(
        (),
        lambda b, x: b.convert(b.iota(dtype="s64", dims=VECTOR, iota_dimension=0) >> 26, dtype="u8"),
        lambda i: i >> 26,
    ),
    "concatenate": Case(
        VECTOR,
        lambda b, x: b.concatenate(x, b.slice(x, slice=[(0, 999)]), dimensions=[0]),
        lambda i: _at(i % SIZE),
    ),
    "pad": Case(
        VECTOR,
        lambda b, x: b.pad(x, 255, padding=[(3, 900)]),
        lambda i: np.where((i >= 3) & (i < SIZE + 3), _at(i - 3), 255),
    ),
    "whole reduction": Case(VECTOR, lambda b, x: _sum(b, x, 0), lambda _: [_sum_below(SIZE)] * len(_)),
    "row reduction": Case(MATRIX, lambda b, x: _sum(b, x, 1), _row_sum),
    "column reduction": Case(MATRIX, lambda b, x: _sum(b, x, 0), _column_sum),
    "row pipeline": Case(
        MATRIX,
        lambda b, x: x + b.broadcast(b.reduce(x, 0, dimensions=[1], to_apply=b.add), dims=MATRIX, dimensions=[0]),
        lambda i, j: _at(i, j) + _row_sum(i),
    ),
    "window": Case(
        VECTOR,
        lambda b, x: b.reduce_window(x, 0, window=[(2,)], to_apply=b.add),
        lambda i: _at(i) + _at(i + 1),
    ),
    "dynamic slice": Case(
        VECTOR, lambda b, x, i: b.dynamic_slice(x, i, dynamic_slice_sizes=[900]), lambda i: _at(FAR + i), (_FAR,)
    ),
    "dynamic slice by s32": Case(
        MATRIX,
        lambda b, x, i: b.dynamic_slice(x, i, i, dynamic_slice_sizes=[3, 40]),
        lambda i, j: _at(ROWS - 3 + i, 40_000 + j),
        (np.array(40_000, np.int32),),
    ),
    "dynamic update": Case(
        VECTOR,
        lambda b, x, i: b.dynamic_update_slice(x, np.full(900, 255, np.uint8), i),
        lambda i: np.where((i >= FAR) & (i < FAR + 900), 255, _at(i)),
        (_FAR.astype(np.uint32),),
    ),
    "gather": Case(VECTOR, _gather, lambda i: _at(PLACES[i]), (PLACES,)),
    "gather by u32": Case(VECTOR, _gather, lambda i: _at(PLACES[i % 5]), (np.tile(PLACES, 20).astype(np.uint32),)),
    "gather by s32": Case(
        MATRIX, _gather, lambda i: _at(*CORNERS[i % 3].astype(np.int64).T), (np.tile(CORNERS, (30, 1)),)
    ),
    "scatter": Case(VECTOR, _scatter, lambda i: _at(i) + np.isin(i, PLACES), (PLACES,)),
    "scatter by s32": Case(
        MATRIX, _scatter, lambda i, j: _at(i, j) + np.isin(i * COLUMNS + j, CORNERS @ [COLUMNS, 1]), (CORNERS,)
    ),
    "cumulative": Case(VECTOR, lambda b, x: _running_sum(b, x, 0), lambda i: _sum_below(i + 1)),
    "cumulative rows": Case(MATRIX, lambda b, x: _running_sum(b, x, 1), lambda i, j: _row_sum(i, j + 1)),
    "cumulative columns": Case(MATRIX, lambda b, x: _running_sum(b, x, 0), lambda i, j: _column_sum(j, i + 1)),
    "inner product": Case(
        VECTOR,
        lambda b, x: _product(b, x, x, [0, 0]),
        lambda _: [SIZE // PERIOD * (np.arange(PERIOD) ** 2).sum() + (np.arange(SIZE % PERIOD) ** 2).sum()] * len(_),
    ),
    "thin product": Case(MATRIX, lambda b, x, y: _product(b, x, y, [1, 0]), lambda i, j: _row_sum(i), (_ROW_ONES,)),
    "matrix product": Case(
        MATRIX,
        lambda b, x, y: b.dot(_floats(b, x), _floats(b, y), lhs_contracting_dims=[1], rhs_contracting_dims=[0]),
        lambda i, j: _row_sum(i),
        (np.ones((COLUMNS, 16), np.uint8),),
    ),
    "product with a huge result": Case(
        (),
        lambda b, _, x, y: b.convert(b.dot(x, y, lhs_contracting_dims=[1], rhs_contracting_dims=[0]), dtype="u8"),
        lambda i, j: 16 * (i % 3) * (j % 7),
        (
            np.repeat(np.arange(ROWS, dtype=np.float32)[:, None] % 3, 16, 1),
            np.repeat(np.arange(COLUMNS, dtype=np.float32)[None] % 7, 16, 0),
        ),
    ),
    "convolution": Case(
        (ROWS, COLUMNS, 1),
        lambda b, x: b.convolution(x, np.ones((2, 1, 1), np.uint8), window=[(2, 1000)], dim_labels="b0f_0io->b0f"),
        lambda i, j, _: _at(i, 1000 * j) + _at(i, 1000 * j + 1),
    ),
    "top-k": Case(
        (SIZE // 160, 160),
        lambda b, x: _element(b, b.topk(x, k=1)),
        lambda i, _: np.minimum(_at(i * 160) + 159, PERIOD - 1),
    ),
    "sort": Case(
        (SIZE // 160, 160),
        lambda b, x: b.sort(x, dimensions=[1], to_apply=lambda u, v: u < v),
        lambda i, j: np.sort(_at(i[:, None] * 160 + np.arange(160)))[np.arange(len(j)), j],
    ),
}
