"""Ops that have one exact answer, against the interpreter."""

from functools import partial

import numpy as np
import pytest
from support.lanes import assert_identical, edge_values, emit_map, mapped, operands, samples

from hlow.codegen.convert import convert
from hlow.codegen.elementwise import apply, emit_elementwise
from hlow.errors import ShapeError
from hlow.interpreter import evaluate_node, floats
from hlow.ir import DType, Op, Shape, build, make
from hlow.ir.dtypes import BF16, F16, F32, F64, PRED, S8, S32, S64, U8, U32, U64
from hlow.llvm.machine_code import emit_assembly
from hlow.llvm.processors import host_target
from hlow.llvm.target import Target, describe_cpu

EXPANDED = {
    Op.CLAMP,
    Op.COMPLEX,
    Op.STOCHASTIC_CONVERT,
    Op.ACOS,
    Op.ACOSH,
    Op.ASIN,
    Op.ASINH,
    Op.ATANH,
    Op.COSH,
    Op.SINH,
}
TYPES = [PRED, DType.S2, DType.U2, DType.S4, DType.U4, S8, U8, DType.S16, S32, U32, S64, U64]
TYPES += [DType.F4E2M1FN, DType.F8E4M3FN, DType.F8E5M2FNUZ, DType.F8E8M0FNU, BF16, F16, F32, F64]
OTHER_TARGETS = [
    describe_cpu("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"})),
    describe_cpu("x86_64-unknown-linux-gnu", "skylake-avx512", frozenset({"avx512bw", "avx2", "fma", "f16c"})),
    Target(triple="nvptx64-nvidia-cuda", processor="sm_80", is_gpu=True),
    Target(triple="amdgcn-amd-amdhsa", processor="gfx942", is_gpu=True),
]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def nodes_on(dtype):
    """Each elementwise instruction that a back end may see on this type."""
    x, y, z = (build.parameter(i, Shape(dtype)) for i in range(3))
    yield make(Op.SELECT, build.parameter(3, Shape(PRED)), x, y)
    for direction in ("EQ", "NE", "LT", "LE", "GT", "GE"):
        for kind in ("", "TOTALORDER")[: 1 + dtype.is_float]:
            yield make(Op.COMPARE, x, y, direction=direction, type=kind)
    for other in DType:
        if other.bits == dtype.bits and not other.is_complex:
            yield make(Op.BITCAST_CONVERT, x, shape=Shape(other))
    for op in Op:
        if op.elementwise and op not in EXPANDED | {Op.SELECT}:
            try:
                yield make(op, *(x, y, z)[: op.row.arity])
            except ShapeError:
                continue


def emit_all(nodes, *values):
    k = values[0].kernel
    return [emit_elementwise(k, node, [values[x.attrs["number"]] for x in node.operands]) for node in nodes]


@pytest.mark.parametrize("lanes", [1, 5])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_exact_ops(dtype, lanes):
    inexact = {*floats.FUNCTIONS} if dtype.is_float else set()
    inexact |= {Op.FMA} if dtype.is_narrow_float or not host_target().has_fma else set()
    nodes = [node for node in nodes_on(dtype) if node.op not in inexact]
    arrays = operands(dtype, 3 if dtype.is_float else 2)
    if dtype is DType.F4E2M1FN:  # it has no NaN, and the sign of one decides which zero it becomes
        arrays = [x[arrays[1] != 0] for x in arrays]
    arrays = [*arrays, arrays[0]][:3] + [np.arange(len(arrays[0])) % 3 == 0]
    for node, actual in zip(nodes, mapped(partial(emit_all, nodes), *arrays, lanes=lanes)):
        inputs = [arrays[x.attrs["number"]] for x in node.operands]
        expected = evaluate_node(make_like(node, inputs), inputs)
        assert_identical(actual, expected, *inputs, what=f"{node} {dict(node.attrs)}")


def make_like(node, arrays):
    parameters = [build.parameter(i, Shape(DType.of(x.dtype), x.shape)) for i, x in enumerate(arrays)]
    return make(node.op, *parameters, shape=Shape(node.dtype, arrays[0].shape), **node.attrs)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(op, dtype) for op in (Op.MAXIMUM, Op.MINIMUM) for dtype in (F32, BF16)]
    + [(op, dtype) for op in (Op.DIVIDE, Op.REMAINDER, Op.POWER) for dtype in (S32, U8)]
    + [(op, S32) for op in (Op.SHIFT_LEFT, Op.SHIFT_RIGHT_LOGICAL, Op.SHIFT_RIGHT_ARITHMETIC)],
    ids=str,
)
def test_a_constant_operand_changes_nothing(op, dtype):
    x, constants = samples(dtype), edge_values(dtype)
    node = make(op, *[build.parameter(i, Shape(dtype, x.shape)) for i in range(2)])
    results = mapped(lambda v: [apply(op, v, v.kernel.constant(c, dtype)) for c in constants], x, lanes=4)
    for constant, actual in zip(constants, results):
        assert_identical(actual, evaluate_node(node, [x, np.full_like(x, constant)]), x, what=constant)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_chain_of_narrow_ops_rounds_after_each(dtype):
    def chain(x, y):
        total = apply(Op.ADD, apply(Op.MULTIPLY, x, y), x)
        return [convert(apply(Op.DIVIDE, apply(Op.NEGATE, total), y), F32)]

    x, y = operands(dtype, 2)
    assert_identical(mapped(chain, x, y)[0], (-(x * y + x) / y).astype(np.float32), x, y)


@pytest.mark.parametrize("target", OTHER_TARGETS, ids=lambda target: target.processor)
@pytest.mark.parametrize("dtype", [DType.S4, U64, BF16, F16, F64], ids=str)
def test_other_targets_need_no_library(target, dtype):
    nodes = [node for node in nodes_on(dtype) if dtype is not F16 or node.op not in floats.FUNCTIONS]

    def emit(*values):
        return emit_all(nodes, *values) + [convert(values[0], goal) for goal in (U64, BF16, F16, F32, DType.F8E5M2)]

    text, _ = emit_map(target, emit, [dtype] * 3 + [PRED], min(4, target.lanes(F32)))
    assembly = emit_assembly(text, target)
    assert "map" in assembly
    for libcall in ("__trunc", "__extend", "__float", "__fix", "__mul", "__div", "fmod", "fmaf", ".extern"):
        assert libcall not in assembly
