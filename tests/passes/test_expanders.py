import ml_dtypes
import numpy as np
import pytest
from support.lowering import check_lowering, lowered, nodes_of, run_lowered, traced

from hlow.backends.gpu.passes.expanders import GPU_EXPANDERS
from hlow.errors import UnsupportedError
from hlow.interpreter import evaluate
from hlow.ir import Computation, DType, Op, Shape, TupleShape, build, make
from hlow.ir.dtypes import BY_TEXT, F32, S32
from hlow.passes.expanders import expand


def normal(*dims, dtype=np.float32):
    return np.asarray(np.random.default_rng(dims).normal(size=dims) * 3).astype(dtype)


def ops_of(function, *arrays):
    return {node.op for node in nodes_of(lowered(traced(function, *arrays)))}


def test_clamp_keeps_nan_and_takes_scalar_bounds():
    bounds = np.array(-1, np.float32), np.array(2, np.float32)
    check_lowering(lambda *xs: make(Op.CLAMP, *xs), bounds[0], np.float32([-3, 0, 5, np.nan]), bounds[1])


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        *[("f64", "f16"), ("s32", "s8"), ("f32", "s4"), ("u8", "pred"), ("s4", "u2"), ("bf16", "f8e5m2")],
        *[("u8", "f4e2m1fn"), ("f6e2m3fn", "u2"), ("f6e3m2fn", "pred"), ("c128", "c64"), ("c64", "f32")],
        *[("c128", "u64"), ("c64", "u8"), ("c64", "s64")],
    ],
)
def test_bitcasts_between_widths(wide, narrow):
    wide, narrow = BY_TEXT[wide], BY_TEXT[narrow]
    x, count = normal(5, 3, dtype=wide.numpy), wide.bits // narrow.bits
    x = x + 1j * x[::-1] if wide.is_complex else x

    def there_and_back(x):
        pieces = make(Op.BITCAST_CONVERT, x, shape=Shape(narrow, x.dims + (count,) * (count > 1)))
        return build.tuple_of([pieces, make(Op.BITCAST_CONVERT, pieces, shape=x.shape)])

    check_lowering(there_and_back, x)


def stochastic(x, random, dtype):
    return run_lowered(lambda x, r: make(Op.STOCHASTIC_CONVERT, x, r, shape=x.shape.with_dtype(dtype)), x, random)[0]


def test_stochastic_convert_to_integers():
    x = np.float32([1.25, 1.25, -1.25, -1.25, 3, 127.5, -1e9, np.inf, np.nan])
    random = np.uint32([2**30 - 1, 2**30, 2**30 - 1, 2**30, 0, 0, 0, 0, 0])
    assert stochastic(x, random, DType.S8).tolist() == [2, 1, -2, -1, 3, 127, -128, 127, 0]


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F8E4M3FN, DType.S16])
def test_stochastic_convert_is_unbiased(dtype):
    x = np.repeat(np.float32([[1.00390625 + 2**-10], [-1.9990234375], [2**-12]]), 4096, axis=1)
    random = np.tile(np.arange(4096, dtype=np.uint32) << 20, (3, 1))
    np.testing.assert_array_equal(stochastic(x, random, dtype).astype(np.float64).mean(1), x[:, 0])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (ml_dtypes.bfloat16, 1e-2)])
@pytest.mark.parametrize("op", [Op.BATCH_NORM_INFERENCE, Op.BATCH_NORM_TRAINING, Op.BATCH_NORM_GRAD])
def test_batch_norm(op, dtype, tolerance):
    x, statistics = normal(4, 3, 5, dtype=dtype), list(abs(normal(4, 3, dtype=dtype)))
    operands = [x, *statistics[:3], x[::-1]] if op is Op.BATCH_NORM_GRAD else [x, *statistics][: op.row.arity]
    check_lowering(lambda *xs: make(op, *xs, epsilon=0.01, feature_index=1), *operands, tolerance=tolerance)


def mapping(body):
    return lambda x, y: make(Op.MAP, x, y, to_apply=build.trace("f", [Shape(F32)] * 2, body))


def test_an_elementwise_map_is_inlined():
    function = mapping(lambda x, y: build.convert(x * 2 > y, S32))
    check_lowering(function, normal(2, 3), normal(3, 2).T)
    assert Op.LOOP not in ops_of(function, normal(2, 3), normal(2, 3))
    check_lowering(mapping(lambda x, y: build.constant(7, S32)), normal(2), normal(2))


@pytest.mark.parametrize("dims", [(2, 3), (), (0, 2)])
def test_any_other_map_is_a_loop(dims):
    function = mapping(lambda x, y: build.reduce(Op.MAXIMUM, build.stack([x, y, x * y], 0), [0]))
    check_lowering(function, normal(*dims), np.asarray(normal(*dims) - 1))


def scanning(body, carries, is_reverse):
    def function(*operands):
        inputs = operands[: len(operands) - carries]
        shapes = [x.shape.with_dims(x.dims[:1]) for x in inputs] + [x.type for x in operands[len(inputs) :]]
        step = build.trace("step", shapes, body)
        return make(Op.SCAN, *operands, dimensions=(1,), num_carries=carries, is_reverse=is_reverse, to_apply=step)

    return function


@pytest.mark.parametrize("is_reverse", [False, True])
@pytest.mark.parametrize("length", [0, 5])
@pytest.mark.parametrize(
    ("op", "becomes"), [(Op.ADD, Op.CUMULATIVE), (Op.MAXIMUM, Op.CUMULATIVE), (Op.SUBTRACT, Op.LOOP)]
)
def test_scan_of_one_op(op, becomes, length, is_reverse):
    function = scanning(lambda x, carry: [make(op, x, carry)] * 2, 1, is_reverse)
    operands = normal(2, length, dtype=np.int32), np.int32([1, -2])
    check_lowering(function, *operands)
    assert (becomes in ops_of(function, *operands)) == bool(length)


def test_scan_of_several_inputs_and_carries():
    function = scanning(lambda x, y, a, b: [x * a, b + y, a], 2, True)
    check_lowering(function, normal(2, 4), -normal(2, 4), normal(2), normal(2) + 1)


def test_a_scan_keeps_its_effects():
    def function(x):
        (p,) = parameters = [build.parameter(0, Shape(F32))]
        step = Computation("step", parameters, -p, [make(Op.RNG_GET_AND_UPDATE_STATE, delta=1)])
        return make(Op.SCAN, x, dimensions=(0,), num_carries=0, to_apply=step)

    assert Op.RNG_GET_AND_UPDATE_STATE in ops_of(function, normal(3))


BATCHED = {"lhs_batch_dims": (0,), "rhs_batch_dims": (0,)}


@pytest.mark.parametrize(
    ("left", "right", "sizes", "result", "contracting", "ragged", "more"),
    [
        ((11, 5), (3, 5, 7), [4, 0, 5], (11, 7), (1, 1), 0, {"rhs_group_dims": (0,)}),
        ((5, 150), (5, 4, 2), [70, 3, 40, 99], (150, 2), (0, 0), 1, {"rhs_group_dims": (1,)}),
        ((2, 90, 5), (2, 2, 5, 3), [[80, 5], [1, 60]], (2, 90, 3), (2, 2), 1, {"rhs_group_dims": (1,), **BATCHED}),
        ((2, 9, 5), (2, 5, 3), [3, 6], (2, 9, 3), (2, 1), 1, {"rhs_group_dims": (0,)}),
        ((4, 150), (150, 3), [70, 0, 75], (3, 4, 3), (1, 0), 1, {}),
        ((2, 4, 50), (2, 3, 50), [[40, 10], [5, 20]], (2, 2, 4, 3), (2, 2), 2, BATCHED),
        ((6, 4, 5), (6, 5, 3), [2, 4], (6, 4, 3), (2, 1), 0, BATCHED),
        ((0, 5), (2, 5, 3), [0, 0], (0, 3), (1, 1), 0, {"rhs_group_dims": (0,)}),
    ],
)
def test_ragged_dot(left, right, sizes, result, contracting, ragged, more):
    axes = {
        "lhs_contracting_dims": contracting[:1],
        "rhs_contracting_dims": contracting[1:],
        "lhs_ragged_dims": (ragged,),
    } | more
    x, y = np.round(normal(*left)), np.round(normal(*right))
    y.flat[0] = np.nan  # which only its own group may see
    arrays = x, y, np.int64(sizes)
    entry = traced(lambda *xs: make(Op.RAGGED_DOT, *xs, shape=Shape(F32, result), **axes), *arrays)
    in_loops = expand(entry, GPU_EXPANDERS)
    assert Op.RAGGED_DOT not in [node.op for node in nodes_of(in_loops)]
    np.testing.assert_equal(evaluate(in_loops, arrays), evaluate(entry, arrays))


@pytest.mark.parametrize(
    "types",
    ["s8 u8 s32", "s8 bf16 f32", "f16 bf16 f32", "f8e5m2 f8e4m3fn f16", "f32 c64 c64", "f32 f32 c64", "pred s8 s8"],
)
def test_mixed_dots(types):
    left, right, result = (BY_TEXT[name] for name in types.split())
    axes = {"lhs_contracting_dims": (1,), "rhs_contracting_dims": (0,)}
    x, y = np.round(normal(2, 3)).astype(left.numpy), abs(np.round(normal(3, 4))).astype(right.numpy)
    check_lowering(lambda x, y: make(Op.DOT, x, y, shape=Shape(result, (2, 4)), **axes), x, y)


def test_collectives_of_one_device():
    def function(x):
        return build.tuple_of(
            [
                make(Op.ALL_REDUCE, x, replica_groups=((0,),), to_apply=build.combiner(Op.ADD, F32)),
                make(Op.ALL_GATHER, x, shape=x.shape, dimensions=(0,)),
                build.element(make(Op.ALL_TO_ALL, x, shape=TupleShape((x.type,))), 0),
                make(Op.COLLECTIVE_PERMUTE, x, source_target_pairs=((0, 0),)),
                make(Op.COLLECTIVE_PERMUTE, x, source_target_pairs=()),
                make(Op.REPLICA_ID),
            ]
        )

    assert [x.tolist() for x in run_lowered(function, np.float32([3]))] == [[3], [3], [3], [3], [0], 0]


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        (Op.COLLECTIVE_BROADCAST, {"replica_groups": ((0, 1),)}),
        (Op.COLLECTIVE_PERMUTE, {"source_target_pairs": ((0, 1),)}),
        (Op.ALL_GATHER, {"shape": Shape(F32, [4]), "dimensions": (0,)}),
    ],
)
def test_collectives_of_several_devices_are_refused(op, attrs):
    with pytest.raises(UnsupportedError, match=f"this {op} spans several devices"):
        run_lowered(lambda x: make(op, x, **attrs), normal(2))
