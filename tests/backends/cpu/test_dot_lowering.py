import math

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.pipeline import check_on_cpu, check_same_results, cpu_code
from support.products import einsum, operands_for, random_convolution, shapes_for, with_specials

import hlow
from hlow.analysis.dot_fusion import fused_operands, pipeline_rows
from hlow.analysis.matmuls import Convolution
from hlow.backends.cpu.passes.dots import lower_dots
from hlow.interpreter import evaluate
from hlow.ir import Module, Op, Shape, build
from hlow.ir.dtypes import F32
from hlow.llvm.target import describe_cpu
from hlow.options import DOT_STRATEGIES, Options

TARGET = describe_cpu("x86_64-unknown-linux-gnu", "haswell", frozenset({"avx2", "fma"}))


def dots_after_lowering(shapes, function):
    before = build.trace("main", shapes, function)
    after = lower_dots(before, TARGET, Options())
    check_same_results(after, before)
    return [node for each in after.call_graph() for node in each.nodes if node.op is Op.DOT]


@pytest.mark.parametrize(("spec", "dims"), [("mk,k->m", (40, 6)), ("k,kn->n", (6, 40)), ("bmk,bk->bm", (2, 40, 6))])
def test_an_invariant_matrix_of_short_sums_has_its_lanes_across_them(spec, dims):
    def iterate(matrix, vector):
        def step(_, x):
            return x + jnp.einsum(spec, *((x, matrix) if spec[0] == "k" else (matrix, x)))[..., ::7]

        return lax.fori_loop(0, 3, step, vector)

    module = hlow.lower(iterate, jnp.zeros(dims), jnp.zeros((*dims[:-2], 6)))
    (loop,) = (x for x in cpu_code(module).fused.nodes if x.op is Op.LOOP)
    assert [x.dims[-1] for x in loop.operands if x.shape.size == math.prod(dims)] == [40]
    check_on_cpu(module)


@pytest.mark.parametrize(
    ("spec", "size", "dots"),
    [("mk,k", 40, 0), ("k,kn", 40, 0), ("m,n", 40, 0), ("bmk,bkn", 6, 0), ("bmk,bkn", 12, 1), ("mk,kn", 40, 1)],
)
def test_only_thin_and_tiny_dots_become_reductions(spec, size, dots):
    shapes = shapes_for(spec, F32, b=9, m=size, k=size, n=size)
    assert len(dots_after_lowering(shapes, lambda x, y: einsum(spec, x, y))) == dots


def test_transposes_of_operands_fold():
    def matmul(x, y):
        return einsum("mk,kn", build.transpose(x, [1, 0]), build.transpose(y, [1, 0]))

    (dot,) = dots_after_lowering(shapes_for("km,nk", F32, m=11, k=13, n=17), matmul)
    assert [x.op for x in dot.operands] == [Op.PARAMETER] * 2


def test_a_transposed_result_swaps_the_operands():
    shapes = shapes_for("bmk,bkn", F32, b=2, m=11, k=13, n=17)
    (dot,) = dots_after_lowering(shapes, lambda x, y: build.transpose(einsum("bmk,bkn", x, y), [2, 0, 1]))
    assert dot.dims == (2, 17, 11)
    (dot,) = dots_after_lowering(shapes, lambda x, y: build.transpose(einsum("bmk,bkn", x, y), [1, 0, 2]))
    assert dot.dims == (2, 11, 17)


def test_a_constant_operand_is_cut_into_panels():
    weights = build.constant(np.arange(64 * 20).reshape(64, 20) % 7, F32)
    (dot,) = dots_after_lowering([Shape(F32, (30, 20))], lambda x: einsum("mk,nk", x, weights))
    assert dot.operands[1].dims == (4, 20, 16)


def test_only_an_operand_that_is_read_once_takes_producers():
    x, y = (build.parameter(i, shape) for i, shape in enumerate(shapes_for("mk,kn", F32, m=4000, k=50, n=60)))
    assert fused_operands(einsum("mk,kn", x, y)) == (0,)


@pytest.mark.parametrize(("spec", "rows"), [("bmk,bkn", 33), ("bmk,bnk", 0), ("bkm,bkn", 0)])
def test_only_operands_read_in_place_join_a_pipeline(spec, rows):
    x, y = (build.parameter(i, shape) for i, shape in enumerate(shapes_for(spec, F32, b=3, m=11, k=13, n=17)))
    assert pipeline_rows(einsum(spec, x, y)) == rows


def test_a_dilated_input_is_split_into_phases_unless_depthwise():
    split = 0
    for seed in range(200):
        before = build.trace("main", *random_convolution(np.random.default_rng(seed), F32, F32))
        after, arrays = lower_dots(before, TARGET, Options()), with_specials(operands_for(before), seed)
        np.testing.assert_array_equal(evaluate(after, arrays), evaluate(before, arrays))
        kept = [conv for x in after.nodes if x.op is Op.CONVOLUTION and (conv := Convolution(x)).is_dilated]
        assert all(conv.is_thin and conv.batches >= 4 for conv in kept)
        split += Convolution(before.root).is_dilated and not kept
    assert split > 50


@pytest.mark.parametrize("spec", ["m,n", "mk,kn"])
@pytest.mark.parametrize("strategy", DOT_STRATEGIES)
def test_a_sum_of_negative_zeros_is_zero(spec, strategy):
    shapes = shapes_for(spec, F32, m=40, k=3, n=40)
    module = Module("m", build.trace("main", shapes, lambda x, y: einsum(spec, x, y)))
    x, y = (np.full(shape.dims, value, np.float32) for shape, value in zip(shapes, (-1, 0)))
    assert not np.signbit(hlow.compile(module, "cpu", dot_strategy=strategy)(x, y)[0]).any()


@pytest.mark.parametrize(
    "spec", ["wxad,adefghij", "wxdh,adefghij", "wxja,adefghij", "adefghij,gdwx", "bwxfi,abdefghij"]
)
def test_a_contraction_of_many_short_axes_is_a_dot_of_matrices(spec):
    shapes = shapes_for(spec, F32, **dict.fromkeys("abdefghijwx", 2) | {"e": 9})
    (dot,) = dots_after_lowering(shapes, lambda x, y: einsum(spec, x, y))
    assert [len(x.dims) for x in dot.operands] == [3, 3]
