"""A program on padded arrays must give what the same program gives on arrays of the real sizes."""

import itertools

import numpy as np
import pytest

import hlow
from hlow.analysis.dynamic_shapes import has_dynamic_shapes
from hlow.errors import ArgumentError, ExecutionError, ShapeError, UnsupportedError
from hlow.interpreter import evaluate
from hlow.ir import Module, Op, Shape, TupleShape, build, make
from hlow.ir.attributes import ConvAxes, WindowAxis
from hlow.ir.dtypes import C64, F32, S32, U8
from hlow.passes.dynamic_shapes.padder import remove_dynamic_shapes

BOUNDS = (4, 6)
DYNAMIC = Shape(F32, BOUNDS, dynamic=(0, 1))
ADD = build.combiner(Op.ADD, F32)


def s32(value):
    return build.constant(value, S32)


def size(x, axis):
    return make(Op.GET_DIMENSION_SIZE, x, dimensions=[axis])


def resized(x, axis, length):
    return make(Op.SET_DIMENSION_SIZE, x, length, dimensions=[axis])


def run(function, shapes, *arguments):
    """Run a function's static form, with NaN in the padding."""
    entry, signature = remove_dynamic_shapes(build.trace("main", shapes, lambda *xs: as_list(function(*xs))))
    assert not any(leaf.dynamic for node in entry.nodes for leaf in node.type.leaves())
    padded = signature.pad_arguments(arguments)
    for x, real in zip(padded, arguments):
        if x.shape != real.shape:
            x[...] = np.nan
            x[tuple(map(slice, real.shape))] = real
    return signature.crop_results(evaluate(entry, padded))


def as_list(result):
    return result if isinstance(result, list) else build.elements(result)


def dot(x, y, left, right, batch=()):
    attrs = {"lhs_contracting_dims": left, "rhs_contracting_dims": right}
    attrs |= {"lhs_batch_dims": batch, "rhs_batch_dims": batch}
    return make(Op.DOT, x, y, shape=Op.DOT.row.rule(x.shape, y.shape, result=x.shape, **attrs), **attrs)


def convolve(x):
    image = build.broadcast(x, (*x.dims, 2), [0, 1])
    window = WindowAxis(3, 2, 2, 1, base_dilation=2)
    kernel = build.constant(np.arange(6).reshape(3, 2, 1), F32)
    axes = ConvAxes(0, 2, (1,), 1, 2, (0,), 0, 2, (1,))
    shape = Shape(F32, (x.dims[0], window.positions(x.dims[1]), 1))
    return make(Op.CONVOLUTION, image, kernel, shape=shape, window=[window], dim_labels=axes)


def gather_rows(x):
    indices = build.convert(build.reduce(Op.MAXIMUM, x, [0]), S32) - 8
    attrs = {"offset_dims": [1], "collapsed_slice_dims": [0], "start_index_map": [0], "index_vector_dim": 1}
    return make(Op.GATHER, x, indices, slice_sizes=[1, x.dims[1]], **attrs)


def scatter_columns(x):
    indices = build.convert(build.reduce(Op.MAXIMUM, x, [0]), S32) & 3
    attrs = {"update_window_dims": [0], "inserted_window_dims": [1], "scatter_dims_to_operand_dims": [1]}
    return make(Op.SCATTER, x, indices, x, index_vector_dim=1, to_apply=ADD, **attrs)


def pool_gradient(x):
    window = [WindowAxis(), WindowAxis(2, 1, 0, 1)]
    select = build.trace("select", [Shape(F32)] * 2, lambda a, b: a >= b)
    return make(Op.SELECT_AND_SCATTER, x, x, build.constant(0, F32), window=window, select=select, scatter=ADD)


def sort(x):
    less = build.trace("less", [Shape(F32)] * 4, lambda a, b, c, d: a < b)
    return make(Op.SORT, x, -x, dimensions=[1], to_apply=less)


def swap_in_loop(x):
    def body(i, a, b, fixed):
        return [i + 1, b + fixed, a + build.reduce(Op.ADD, fixed, [0, 1])]

    return build.loop([s32(0), x, x * 2], lambda i, *rest: i < size(rest[-1], 0), body, [x])


def branch(x):
    arms = [build.trace("arm", [x.shape.with_dims(x.dims)], f) for f in (lambda y: [-y], lambda y: [y * y])]
    return make(Op.SWITCH, size(x, 0) & 1, x, branch_computations=arms)


def grouped_convolution(x):
    image = build.broadcast(x, (*x.dims, 2), [0, 1])
    kernel, axes = build.constant(np.arange(4).reshape(2, 1, 2), F32), ConvAxes(0, 2, (1,), 1, 2, (0,), 0, 2, (1,))
    attrs = {"window": [WindowAxis(2, high=1)], "dim_labels": axes, "feature_group_count": 2}
    return make(Op.CONVOLUTION, image, kernel, shape=image.shape, **attrs)


def sort_within_elements(x):
    less = build.trace("less", [Shape(F32)] * 2, lambda a, b: a < b)
    return make(Op.SORT, build.stack([x, 9 - x], 2), dimensions=[2], to_apply=less)


def normalise_pairs(x):
    statistics = [build.constant(each, F32) for each in ([2, 3], [1, 0], [5, 6], [3, 15])]
    return make(Op.BATCH_NORM_INFERENCE, build.stack([x, -x], 2), *statistics, epsilon=1.0, feature_index=2)


def interleave_fft_boundaries(x):
    return make(Op.FFT, build.stack([x, x * x], 2), fft_type="RFFT", fft_length=[2])


FUNCTIONS = {
    "grouped convolution": grouped_convolution,
    "sort along a static axis": sort_within_elements,
    "batch norm": normalise_pairs,
    "fft": interleave_fft_boundaries,
    "top-k of integers": lambda x: make(Op.TOPK, build.convert(x, S32), k=min(2, x.dims[1]), largest=False),
    "elementwise": lambda x: build.select(x > 3, x * x, -x),
    "sizes": lambda x: [size(x, 0), size(x, 1)],
    "sum": lambda x: [build.reduce(Op.ADD, x, axes) for axes in ([0], [1], [0, 1])],
    "sum from five": lambda x: make(Op.REDUCE, x, build.constant(5, F32), dimensions=[1], to_apply=ADD),
    "transpose": lambda x: build.transpose(build.broadcast(x, (2, *x.dims), [1, 2]), [2, 0, 1]),
    "reverse": lambda x: [make(Op.REVERSE, x, dimensions=axes) for axes in ([0], [0, 1])],
    "slice": lambda x: build.slice_along(x, 1, min(1, x.dims[1]), x.dims[1], 2),
    "pad": lambda x: build.pad(x, 7, [(1, 2, 1), (0, 1, 0)]),
    "concatenate": lambda x: [build.concatenate([x, -x, x], axis) for axis in (0, 1)],
    "flatten": lambda x: build.reshape(x, [x.shape.size]),
    "add unit axes": lambda x: build.reshape(x, [1, x.dims[0], 1, x.dims[1], 1]) if x.shape.size else x,
    "bits": lambda x: make(Op.BITCAST_CONVERT, x, shape=Shape(U8, (*x.dims, 4))),
    "window": lambda x: make(
        Op.REDUCE_WINDOW,
        x,
        build.constant(0, F32),
        window=[WindowAxis(2, 2), WindowAxis(2, 1, 1, 2, 2, 2)],
        to_apply=ADD,
    ),
    "dot": lambda x: [dot(x, x, (1,), (1,)), dot(x, x, (0,), (0,)), dot(x, x, (1,), (1,), (0,))],
    "convolution": convolve,
    "sort": sort,
    "top-k": lambda x: make(Op.TOPK, x - 30, k=min(3, x.dims[1])),
    "select-and-scatter": pool_gradient,
    "loop": swap_in_loop,
    "switch": branch,
    "gather": gather_rows,
    "scatter": scatter_columns,
    "dynamic-slice": lambda x: make(Op.DYNAMIC_SLICE, x, s32(2), s32(0), dynamic_slice_sizes=[1, x.dims[1]]),
    "update": lambda x: make(Op.DYNAMIC_UPDATE_SLICE, build.pad(x, 0, [(2, 0), (1, 0)]), -x, s32(1), s32(5)),
}
NEEDS_ELEMENTS = {
    "add unit axes",
    "gather",
    "scatter",
    "dynamic-slice",
    "sort along a static axis",
    "batch norm",
    "fft",
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_padding_changes_nothing(name):
    function, least = FUNCTIONS[name], int(name in NEEDS_ELEMENTS)
    for dims in itertools.product(*[range(least, n + 1) for n in BOUNDS]):
        x = np.random.default_rng(0).permutation(24)[: dims[0] * dims[1]].reshape(dims).astype(np.float32)
        wanted = evaluate(build.trace("main", [Shape(F32, dims)], lambda x: as_list(function(x))), [x])
        for got, want in zip(run(function, [DYNAMIC], x), wanted, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    ("before", "real", "after", "wanted"),
    [
        (Shape(F32, (12,), dynamic=(0,)), (6,), Shape(F32, (4, 3), dynamic=(0,)), (2, 3)),
        (Shape(F32, (12,), dynamic=(0,)), (8,), Shape(F32, (4, 3), dynamic=(1,)), (4, 2)),
        (Shape(F32, (2, 6), dynamic=(1,)), (2, 3), Shape(F32, (3, 4), dynamic=(1,)), (3, 2)),
        (Shape(F32, (4,), dynamic=(0,)), (3,), Shape(F32, (1, 4)), (1, 3)),
        (Shape(F32, (1, 4), dynamic=(0,)), (0, 4), Shape(F32, (4,), dynamic=(0,)), (0,)),
        (Shape(F32, (4, 1), dynamic=(1,)), (4, 1), Shape(F32, (4,)), (4,)),
        (Shape(F32, (4, 1), dynamic=(1,)), (4, 0), Shape(F32, (4,)), (0,)),
    ],
)
def test_a_reshape_keeps_the_order_of_real_elements(before, real, after, wanted):
    x = np.arange(np.prod(real), dtype=np.float32).reshape(real)
    (got,) = run(lambda x: make(Op.RESHAPE, x, shape=after), [before], x)
    np.testing.assert_array_equal(got, x.reshape(wanted), strict=True)


def test_a_dynamic_reshape_takes_its_sizes_from_operands():
    def function(x, rows):
        return make(Op.DYNAMIC_RESHAPE, x, rows, s32(2), shape=DYNAMIC)

    x = np.float32([[1, 2, 3, 4, 5, 6]])
    assert run(function, [DYNAMIC, Shape(S32)], x, np.array(3, np.int32))[0].tolist() == [[1, 2], [3, 4], [5, 6]]
    with pytest.raises(ExecutionError, match="different numbers of elements"):
        run(function, [DYNAMIC, Shape(S32)], x, np.array(2, np.int32))


def test_pad_to_static_and_slice_to_dynamic():
    def function(x):
        parts = TupleShape((Shape(F32, BOUNDS), Shape(S32), Shape(S32)))
        array, rows, columns = build.elements(make(Op.CUSTOM_CALL, x, shape=parts, custom_call_target="PadToStatic"))
        sliced = make(Op.CUSTOM_CALL, array, columns, rows, shape=DYNAMIC, custom_call_target="SliceToDynamic")
        return [array, sliced]

    array, sliced = run(function, [DYNAMIC], np.float32([[1, 2]]))
    assert (array.shape, array.sum(), sliced.tolist()) == (BOUNDS, 3, [[1], [0]])
    with pytest.raises(ShapeError, match="size for each of its axes"):
        run(lambda x: make(Op.CUSTOM_CALL, x, shape=DYNAMIC, custom_call_target="SliceToDynamic"), [DYNAMIC], array)


def grow_in_body(x, n):
    return build.loop(
        [resized(x, 0, s32(0))], lambda y, n: size(y, 0).ne(n), lambda y, n: [resized(y, 0, size(y, 0) + 1)], [n]
    )


def grow_in_condition(x, n):
    (count,) = build.loop([s32(0)], lambda i, x, n: size(resized(x, 0, i), 0).ne(n), lambda i, x, n: [i + 1], [x, n])
    return build.slice_along(x, 0, 0, 2) * build.convert(count.eq(n), F32)


def resize_in_branch(x, n):
    arms = [build.trace("arm", [x.shape, n.shape], f) for f in (lambda x, n: [x], lambda x, n: [resized(x, 0, n)])]
    return make(Op.SWITCH, n, x, n, branch_computations=arms)


@pytest.mark.parametrize("function", [lambda x, n: resized(x, 0, n), grow_in_body, grow_in_condition, resize_in_branch])
def test_a_size_beyond_its_bound_is_an_error_and_not_a_hang(function):
    shapes, x = [Shape(F32, [4]), Shape(S32)], np.ones(4, np.float32)
    assert run(function, shapes, x, np.array(2, np.int32))[0].tolist() == [1, 1]
    for bad in (5, -1):
        with pytest.raises(ExecutionError, match="beyond its bound of 4"):
            run(function, shapes, x, np.array(bad, np.int32))


def test_nested_loops_that_each_make_an_axis_dynamic_are_not_lowered_afresh():
    def nest(x, levels):
        def body(i, _, fixed):
            return [i + 1, nest(fixed, levels - 1) if levels else resized(fixed, 0, i + 2)]

        return build.loop([s32(0), x], lambda i, *_: i < 1, body, [x])[1]

    assert run(lambda x: nest(x, 30), [Shape(F32, [4])], np.float32([5, 6, 7, 8]))[0].tolist() == [5, 6]


def test_a_select_that_is_not_one_comparison_is_refused_over_a_dynamic_axis():
    select = build.trace("select", [Shape(F32)] * 2, lambda a, b: abs(a) >= abs(b))
    with pytest.raises(UnsupportedError, match="must select by one comparison"):
        run(lambda x: pool_gradient(x).with_attrs(select=select), [DYNAMIC])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: build.concatenate([x, build.full(Shape(F32, (2**32, 6)), 0)], 0),
        lambda x: build.reshape(build.broadcast(x, (*BOUNDS, 2**27), [0, 1]), [4, 2**15, 6 * 2**12]),
        lambda x: build.pad(x, 0, [(2**32, -(2**32)), (0, 0)]),
        lambda x: build.slice_along(x, 0, 0, 4, 2**32),
        lambda x: make(Op.REDUCE_WINDOW, x, build.constant(0, F32), window=[WindowAxis(2, 2**32)] * 2, to_apply=ADD),
    ],
)
def test_sizes_that_s32_cannot_count_are_refused(function):
    with pytest.raises(UnsupportedError, match="dynamic sizes are s32"):
        run(function, [DYNAMIC])


def test_operands_must_agree():
    with pytest.raises(ExecutionError, match="add: the dynamic sizes of the operands differ"):
        run(lambda x, y: x + y, [DYNAMIC] * 2, np.ones((2, 2), np.float32), np.ones((2, 3), np.float32))


@pytest.mark.parametrize("x", [np.ones((5, 6), np.float32), np.ones(4, np.float32), np.ones((2, 2))])
def test_an_argument_must_fit(x):
    with pytest.raises(ArgumentError, match=r"argument 0 must be f32\[<=4,<=6\]"):
        run(lambda x: x, [DYNAMIC], x)


def test_a_transform_along_a_dynamic_axis_is_refused():
    with pytest.raises(UnsupportedError, match="fft cannot take an operand whose axis 1 is dynamic"):
        run(lambda x: make(Op.FFT, build.convert(x, C64), fft_type="FFT", fft_length=[6]), [DYNAMIC])


def test_a_static_program_is_told_apart():
    def module(shape, function):
        return Module("m", build.trace("main", [shape], function))

    assert not has_dynamic_shapes(module(Shape(F32, BOUNDS), lambda x: -x))
    assert has_dynamic_shapes(module(DYNAMIC, lambda x: -x))
    assert has_dynamic_shapes(module(Shape(F32, BOUNDS), lambda x: resized(x, 0, s32(1))))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_code_does_the_same(name):
    main = build.trace("main", [DYNAMIC], lambda x: as_list(FUNCTIONS[name](x)))
    x = np.float32([[9, 2, 11, 4], [5, 6, 1, 8], [3, 10, 7, 0]])
    for got, want in zip(hlow.compile(Module("m", main))(x), run(FUNCTIONS[name], [DYNAMIC], x), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


STACK = """
HloModule stack
push {
  state = (s32[<=4], s32[]) parameter(0)
  stack = s32[<=4] get-tuple-element(state), index=0
  n = s32[] get-tuple-element(state), index=1
  size = s32[] get-dimension-size(stack), dimensions={0}
  one = s32[] constant(1)
  next = s32[] add(size, one)
  grown = s32[<=4] set-dimension-size(stack, next), dimensions={0}
  item = s32[1] reshape(next)
  pushed = s32[<=4] dynamic-update-slice(grown, item, size)
  ROOT new = (s32[<=4], s32[]) tuple(pushed, n)
}
is_short {
  state = (s32[<=4], s32[]) parameter(0)
  stack = s32[<=4] get-tuple-element(state), index=0
  n = s32[] get-tuple-element(state), index=1
  size = s32[] get-dimension-size(stack), dimensions={0}
  ROOT more = pred[] compare(size, n), direction=LT
}
ENTRY main {
  state = (s32[<=4], s32[]) parameter(0)
  ROOT loop = (s32[<=4], s32[]) while(state), condition=is_short, body=push
}
"""

BOUNDED_SUM = """
func.func @main(%x: tensor<?xf32, #stablehlo.bounds<8>>, %n: tensor<i32>)
    -> (tensor<f32>, tensor<?xf32, #stablehlo.bounds<8>>) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0]
      : (tensor<?xf32, #stablehlo.bounds<8>>, tensor<f32>) -> tensor<f32>
  %head = stablehlo.set_dimension_size %x, %n, dim = 0
      : (tensor<?xf32, #stablehlo.bounds<8>>, tensor<i32>) -> tensor<?xf32, #stablehlo.bounds<8>>
  return %sum, %head : tensor<f32>, tensor<?xf32, #stablehlo.bounds<8>>
}
"""


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
def test_results_come_back_at_their_real_sizes(device):
    push = hlow.compile(STACK, device=device)
    assert push(np.int32([7]), np.int32(3))[0].tolist() == [7, 2, 3]
    with pytest.raises(ExecutionError, match=r":10:\d+: error: set-dimension-size: .* beyond its bound of 4"):
        push(np.int32([]), np.int32(5))
    total, head = hlow.compile(BOUNDED_SUM, device=device)(np.float32([1, 2, 3]), np.int32(2))
    assert (total, head.tolist()) == (6, [1, 2])
