from dataclasses import replace

import numpy as np
import pytest
from support.lanes import edge_values, needs_x86, samples
from support.lines import check_exactly, drawn, on_cpu, strategy_names
from support.lowering import traced
from support.pipeline import cpu_code
from support.targets import for_each_target

from hlow.backends.cpu import backend
from hlow.ir import DType, Op, Shape, build, make
from hlow.ir.dtypes import BF16, F16, F32, F64, PRED, S8, S32, S64, U32, U64
from hlow.llvm.processors import host_target
from hlow.passes.normalise import normalise
from hlow.passes.simplify import simplify


def total(direction):
    return lambda a, b, *_: a.apply(Op.COMPARE, b, direction=direction, type="TOTALORDER" * a.dtype.is_float)


def as_jax(a, b, *_):
    return total("LT")(*[build.select(x.ne(x), np.nan, build.select(x.eq(0), 0, x)) for x in (a, b)])


def sorting(precedes, axis=-1):
    """Sort the operands, and their indices with them so that any loss of stability shows."""

    def function(*xs):
        xs = (*xs, build.iota(xs[0].dims, axis % len(xs[0].dims)))
        comparator = build.trace("precedes", [Shape(x.dtype) for x in xs for _ in "ab"], precedes)
        return make(Op.SORT, *xs, dimensions=(axis % len(xs[0].dims),), is_stable=True, to_apply=comparator)

    return function


@pytest.mark.parametrize("dtype", [PRED, DType.S4, S8, U32, S64, U64, DType.F8E4M3FNUZ, BF16, F32, F64], ids=str)
def test_every_kind_of_key(dtype):
    check_exactly(sorting(total("GT" if dtype.bits % 16 else "LT")), drawn(samples(dtype, 50), 3, 301))


@pytest.mark.parametrize("length", [2, 7, 16, 17, 48, 100, 1024, 1040, 16384, 70001, 140000])
def test_lengths(length):
    check_exactly(sorting(as_jax), drawn(samples(F32), 2 if length < 100000 else 1, length))


@pytest.mark.parametrize("pattern", [np.arange(6600), np.arange(6600)[::-1], np.zeros(6600), np.arange(6600) % 1025])
def test_runs_that_do_not_interleave(pattern):
    check_exactly(sorting(total("LT")), pattern.astype(np.int32))


def test_long_keys_in_a_long_line():
    check_exactly(sorting(as_jax), drawn(samples(F64), 67000))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("precedes", [total("GT"), lambda a, b, *_: a - b < 0], ids=["key", "comparator"])
def test_other_axes_and_fused_producers(axis, precedes):
    check_exactly(lambda x: sorting(precedes, axis)(x * x - 3, x), drawn(np.arange(-9, 9, dtype=np.int32), 21, 35, 3))


def test_several_keys():
    def precedes(a, b, c, d, e, f, *_):
        return (a < b) | (a.eq(b) & ((d < c) | (c.eq(d) & (e < f))))

    values = np.int8([-1, 0, 5]), np.float64([-0.0, 0, 1, 1 + 2**-52, -np.inf]), edge_values(S64)
    check_exactly(sorting(precedes), *[drawn(x, 2, 500, seed=i) for i, x in enumerate(values)])


def lexically(directions):
    def precedes(*xs):
        pairs = list(zip(xs[::2], xs[1::2], directions))
        result = total(directions[-1])(*pairs[-1][:2])
        for a, b, direction in reversed(pairs[:-1]):
            result = total(direction)(a, b) | (total("EQ")(a, b) & result)
        return result

    return precedes


@pytest.mark.parametrize(("axis", "directions"), [(0, ["LT", "GT"]), (1, ["GT", "LT"])])
@pytest.mark.parametrize("turn", [0, 3, 6, 9])
def test_many_keys_of_every_kind(axis, directions, turn):
    dtypes = [PRED, DType.S4, S8, U32, S64, BF16, U64, DType.F8E4M3FNUZ, F16, F32, F64, S32]
    keys = [drawn(edge_values(x), 40, 45, seed=i) for i, x in enumerate(dtypes[turn:] + dtypes[:turn])]
    for i, key in enumerate(keys[:-3]):  # most ties last until the later keys
        key[drawn([True] * 9 + [False], 40, 45, seed=99 + i)] = key[0, 0]
    check_exactly(sorting(lexically(directions * 6), axis), *keys)


def test_the_code_of_a_sort_is_linear_in_its_keys():
    def lines(count):
        function = sorting(lexically(["LT"] * count))
        return cpu_code(traced(function, *[np.zeros(200, np.int32)] * count)).text.count("\n")

    assert lines(40) < 2.2 * lines(20) < 11000


@pytest.mark.parametrize("length", [2, 5, 64, 1001])
def test_a_comparator_that_is_no_key(length):
    check_exactly(sorting(lambda a, b, *_: a + 1 <= b), drawn(np.arange(20, dtype=np.int32), 3, length))


@pytest.mark.parametrize(
    "precedes", [lambda a, b, *_: a.ne(b), lambda a, b, *_: a <= b, lambda a, b, *_: a < b, lambda a, b, *_: a * b < 1]
)
def test_a_comparator_that_is_no_order_still_permutes(precedes):
    x = drawn(edge_values(F32), 777)
    values, indices = on_cpu(sorting(precedes), x)
    assert sorted(indices) == list(range(777))
    np.testing.assert_array_equal(values, x[indices])


def top(k, largest=True):
    return lambda x: make(Op.TOPK, x, k=k, largest=largest)


@pytest.mark.parametrize("dtype", [PRED, S8, U32, S32, U64, F16, F32, F64], ids=str)
@pytest.mark.parametrize("length", [45, 5003])
def test_top_k_of_each_type(dtype, length):
    check_exactly(top(9, largest=dtype.bits != 32), drawn(samples(dtype, 50), 3, length))


@pytest.mark.parametrize(
    ("length", "k"),
    [
        (1, 1),
        (2, 2),
        (3, 1),
        (31, 4),
        (33, 8),
        (200, 200),
        (3000, 700),
        (5000, 70),
        (200001, 9),
        (90000, 33),
        (90000, 64),
    ],
)
def test_top_k_sizes(length, k):
    check_exactly(top(k), drawn(samples(F32), 2, length))


@pytest.mark.parametrize(
    ("dtype", "dims", "k"),
    [(F32, (4, 6, 170), 16), (S8, (257, 1, 100), 1), (S32, (2, 2, 1, 129, 100), 3), (F16, (22, 5, 1, 41), 3)],
    ids=str,
)
def test_top_k_of_many_short_lines(dtype, dims, k):
    check_exactly(top(k), drawn(samples(dtype, 50), *dims))


def test_top_k_of_ties_and_of_rising_lines():
    rising = np.arange(5000)
    lines = [np.full(5000, S32.min), np.full(5000, S32.max), rising, -rising, rising // 7]
    check_exactly(top(12), np.int32(lines))
    check_exactly(top(40), np.int32(lines).repeat(20, axis=1))


@needs_x86
def test_narrow_vectors():
    x = drawn(samples(F32), 3, 333)
    check_exactly(sorting(as_jax), x, cpu="x86-64")
    check_exactly(top(6), drawn(samples(F32), 5001), cpu="x86-64")


def test_wide_vectors(monkeypatch):
    """The networks of AVX-512, which LLVM splits to fit this processor."""
    monkeypatch.setattr(backend, "host_target", lambda cpu: replace(host_target(cpu), vector_bytes=64))
    check_exactly(sorting(as_jax), drawn(samples(F32), 6666))
    check_exactly(top(20), drawn(samples(F32), 9001))


sorts_by_algorithm = pytest.mark.parametrize(
    ("dtype", "dims", "name"),
    [
        (S8, (5, 3001), "radix sort"),
        (PRED, (2, 700), "radix sort"),
        (F16, (3, 40003), "radix sort"),
        (F32, (300007,), "radix sort in chunks"),
        (U64, (2, 270001), "radix sort in chunks"),
        (F32, (66000,), "radix sort in chunks"),
        (F32, (30000,), "key sort"),
        (F32, (5, 3001), "key sort"),
    ],
    ids=str,
)


@sorts_by_algorithm
@for_each_target
def test_long_lines_and_short_keys_take_a_radix_sort(dtype, dims, name, target):
    assert strategy_names(traced(sorting(total("GT")), np.zeros(dims, dtype.numpy)), target=target) == [name]


@sorts_by_algorithm
def test_each_algorithm_sorts(dtype, dims, name):
    check_exactly(sorting(total("GT")), drawn(samples(dtype, 2000), *dims))


@pytest.mark.parametrize("precedes", [as_jax, total("GT"), lambda a, b, *_: b < a])
@pytest.mark.parametrize(("start", "limit", "stride"), [(0, 5, 1), (2, 8, 3), (195, 200, 1), (193, 199, 2), (0, 1, 1)])
def test_the_end_of_a_sort_is_a_top_k(precedes, start, limit, stride):
    def ends(x):
        both = build.elements(sorting(precedes, 1)(x))
        return build.tuple_of(build.slice_along(y, 1, start, limit, stride) for y in both)

    x = drawn(np.float32([-0.0, 0, 1, 1, -2, np.inf, *[np.nan, -np.nan] * (precedes is as_jax)]), 3, 200, 2)
    ops = [node.op for node in simplify(normalise(traced(ends, x))).nodes]
    assert ops.count(Op.TOPK) == 1 and Op.SORT not in ops
    check_exactly(ends, x)


@pytest.mark.parametrize(("start", "limit"), [(99, 101), (0, 20)])
def test_the_middle_of_a_sort_needs_all_of_it(start, limit):
    def middle(x):
        return build.slice_along(build.element(sorting(as_jax)(x), 0), 0, start, limit)

    assert Op.SORT in [node.op for node in simplify(traced(middle, np.zeros(200, np.float32))).nodes]
