import numpy as np
import pytest
from support.lowering import check_lowering, lowered, run_lowered, traced

from hlow.ir import DType, Op, Shape, TupleShape, build, make
from hlow.ir.attributes import ConvAxes, WindowAxis
from hlow.ir.dtypes import C64, C128, F32, S32
from hlow.ir.slices import window_at, with_window_at
from hlow.passes.expanders.split_complex import split_complex

Z = Shape(C64)


def numbers(*dims, seed=0):
    """Small whole numbers, so that sums and products are exact and real parts often tie."""
    real, imaginary = np.random.default_rng(seed).integers(-2, 3, (2, *dims))
    return np.asarray(real + 1j * imaginary, np.complex64)


def test_a_real_program_is_returned_as_it_is():
    entry = traced(lambda x: build.reduce(Op.ADD, x * x, [0]), np.float32([1, 2]))
    assert split_complex(entry) is entry


ONE = build.constant(1, S32)
FUNCTIONS = {
    "arithmetic": lambda z, w: -z * w + (z - w) * (2 - 1j),
    "order": lambda z, w: build.tuple_of(
        [z < w, z >= w, z.eq(w), z.ne(w), z.apply(Op.MAXIMUM, w), z.apply(Op.MINIMUM, w)]
    ),
    "clamp": lambda z, w: make(Op.CLAMP, build.constant(-1 + 1j, C64), z, w),
    "parts": lambda z, w: z.apply(Op.IMAG).apply(Op.COMPLEX, w.apply(Op.REAL)),
    "converts": lambda z, w: build.tuple_of([build.convert(z, C128), build.convert(build.convert(z, S32), C64)]),
    "iota": lambda z, w: z + build.iota(z.dims, 1, C64),
    "select": lambda z, w: build.select(z < w, z, 3j),
    "movement": lambda z, w: build.pad(build.transpose(build.concatenate([z, w], 0), [1, 0]), 1 + 2j, [(1, -1, 1)] * 2),
    "windows": lambda z, w: with_window_at(z, 1, ONE, make(Op.REVERSE, window_at(w, 1, ONE, 2), dimensions=(0,))),
    "dot": lambda z, w: make(
        Op.DOT, z, w, shape=Shape(C128, (3, 3)), lhs_contracting_dims=(1,), rhs_contracting_dims=(1,)
    ),
    "convolution": lambda z, w: make(
        Op.CONVOLUTION, z, w, shape=Shape(C64, (3, 3)), dim_labels=ConvAxes(0, 1, (), 1, 0, (), 0, 1, ())
    ),
    "loop": lambda z, w: build.tuple_of(
        build.loop([z, ONE, w], lambda z, i, *_: i < 3, lambda z, i, w, fixed: [w * fixed, i + 1, z], [z - w])
    ),
    "switch": lambda z, w: make(
        Op.SWITCH,
        ONE,
        z,
        branch_computations=[build.trace("b", [z.type], f) for f in (lambda z: [z, z < z], lambda z: [z * z, z.eq(1)])],
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_meaning_is_kept(name):
    check_lowering(FUNCTIONS[name], numbers(3, 4), numbers(3, 4, seed=1))


def test_a_convert_ignores_the_imaginary_part():
    assert run_lowered(lambda z: build.convert(z, DType.PRED), np.complex64([1j, 1]))[0].tolist() == [False, True]


@pytest.mark.parametrize(("combine", "count"), [(Op.ADD, 2), (Op.MULTIPLY, 1), (Op.MAXIMUM, 1)])
@pytest.mark.parametrize("op", [Op.REDUCE, Op.REDUCE_WINDOW, Op.CUMULATIVE, Op.SCATTER])
def test_only_a_combiner_that_mixes_the_parts_is_variadic(op, combine, count):
    def function(z):
        others, attrs = (
            [build.constant({Op.ADD: 0, Op.MULTIPLY: 1, Op.MAXIMUM: -9}[combine], C64)],
            {"dimensions": (0,)},
        )
        if op is Op.REDUCE_WINDOW:
            attrs = {"window": (WindowAxis(3, 2, 1, 1),)}
        if op is Op.SCATTER:
            others = [build.constant([1, 4, 1, 9, 0, 1], S32), z]
            attrs = {"update_window_dims": (), "inserted_window_dims": (0,), "scatter_dims_to_operand_dims": (0,)}
            attrs["index_vector_dim"] = 1
        return make(op, z, *others, to_apply=build.combiner(combine, C64), **attrs)

    check_lowering(function, numbers(6))
    assert [node.op for node in lowered(traced(function, numbers(6))).nodes].count(op) == count


def test_sort_of_complex_and_real_operands():
    comparator = build.trace("less", [Shape(S32)] * 2 + [Z] * 2, lambda i, j, z, w: (z < w) | (z.eq(w) & (i > j)))
    operands = np.arange(20, dtype=np.int32), numbers(20)
    check_lowering(lambda *xs: make(Op.SORT, *xs, dimensions=(0,), to_apply=comparator), *operands)


def test_select_and_scatter():
    callees = {"select": build.trace("ge", [Z, Z], lambda z, w: z >= w), "scatter": build.combiner(Op.ADD, C64)}
    window = WindowAxis(2, 1, 1, 0), WindowAxis(3, 2, 3, 1)
    operands = numbers(4, 5), numbers(4, 4, seed=1), np.array(0, np.complex64)
    check_lowering(lambda *xs: make(Op.SELECT_AND_SCATTER, *xs, window=window, **callees), *operands)


def test_complex_values_inside_a_real_callee():
    def body(x, i):
        return [(x.apply(Op.COMPLEX, x) * (1 + 2j)).apply(Op.IMAG), i + 1]

    check_lowering(lambda x: build.loop([x, ONE], lambda x, i: i < 3, body)[0], np.float32([1, 2]))


def test_memory_passes_straight_between_boundaries():
    def function(z):
        return make(Op.LIBRARY_CALL, z, shape=TupleShape((z.type, Shape(S32))), name="anything")

    entry = split_complex(traced(function, numbers(3)))
    assert {node.op for node in entry.nodes} == {Op.PARAMETER, Op.LIBRARY_CALL, Op.GET_TUPLE_ELEMENT, Op.TUPLE}
    assert entry.result_shape == TupleShape((Shape(F32, (3, 2)), Shape(S32)))
