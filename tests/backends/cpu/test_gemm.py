"""Dots and convolutions on the CPU. Operands are whole numbers, so results must equal the interpreter's exactly."""

import dataclasses

import numpy as np
import pytest
from support.pipeline import cpu_code, fusions
from support.products import einsum, operands_for, random_convolution, shapes_for
from support.targets import for_each_target

import hlow
from hlow.analysis.matmuls import Dot
from hlow.backends.cpu import backend
from hlow.backends.cpu.emitters.gemm.lookahead import Runs
from hlow.backends.cpu.emitters.gemm.microkernel import Word
from hlow.backends.cpu.emitters.gemm.operands import Operand
from hlow.interpreter import evaluate
from hlow.ir import DType, Module, Op, Shape, build, make
from hlow.ir.attributes import ConvAxes, WindowAxis
from hlow.ir.dtypes import BF16, F16, F32, F64, PRED, S8, S16, S32, S64, U8, U32
from hlow.llvm.machine_code import emit_assembly
from hlow.llvm.processors import host_target
from hlow.llvm.target import describe_cpu
from hlow.options import DOT_STRATEGIES

TRANSPOSITIONS = ["mk,kn", "mk,nk", "km,kn", "km,nk"]
TYPES = [
    *[(t, t) for t in (F64, F16, BF16, DType.F8E5M2, S8, U8, DType.S4, S32, U32, S64, PRED)],
    *[(BF16, F32), (F32, F64), (F64, F32), (S8, S32), (U8, S32), (S16, S32), (DType.U16, S32), (S32, S64), (S8, F32)],
]


def check(shapes, function, **options):
    entry = build.trace("main", shapes, function)
    arrays = operands_for(entry)
    wanted = evaluate(entry, arrays)
    results = hlow.compile(Module("dot", entry), device="cpu", cache=False, **options)(*arrays)
    for got, want in zip(results, wanted if isinstance(wanted, tuple) else [wanted], strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(*(x.astype(np.float64) if x.itemsize < 4 else x for x in (got, want)))


def check_dot(spec, types=(F32, F32), options=None, **sizes):
    check(shapes_for(spec, types[0], **sizes), lambda x, y: einsum(spec, x, y, types[1]), **options or {})


@pytest.mark.parametrize("strategy", DOT_STRATEGIES)
@pytest.mark.parametrize("spec", [*TRANSPOSITIONS, "mbk,nbk", "kmb,nkb", "pmkl,lnk", "mlk,kqln"])
def test_every_strategy_takes_any_axes(strategy, spec):
    check_dot(spec, options={"dot_strategy": strategy}, m=29, k=35, n=37, b=3, p=2, l=3, q=2)


@pytest.mark.parametrize("types", TYPES, ids=str)
@pytest.mark.parametrize("spec", ["mk,kn", "km,nk", "mk,k"])
def test_every_type(types, spec):
    check_dot(spec, types, m=27, k=21, n=19)


@pytest.mark.parametrize("types", [(F64, F64), (BF16, BF16), (S32, S32)], ids=str)
def test_blas_takes_other_types_or_leaves_them(types):
    check_dot("bmk,bkn", types, {"dot_strategy": "blas"}, b=2, m=9, k=21, n=19)


@pytest.mark.parametrize("types", [(F32, F32), (S8, S32)], ids=str)
@pytest.mark.parametrize("spec", ["mk,kn", "km,nk"])
@pytest.mark.parametrize(("rows", "vectors", "depth"), [(1, 1, 1), (5, 3, 16), (8, 1, 40)])
def test_tile_sizes(types, spec, rows, vectors, depth):
    options = {"dot_tile_rows": rows, "dot_tile_vectors": vectors, "dot_tile_depth": depth}
    check_dot(spec, types, options, m=43, k=67, n=53)


@pytest.mark.parametrize("strategy", ["small", "packed"])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 2, 1), (2, 3, 5), (7, 9, 8), (5, 300, 17), (25, 4, 273)])
def test_matrices_smaller_than_a_tile_or_just_larger(strategy, m, k, n):
    check_dot("mk,kn", options={"dot_strategy": strategy}, m=m, k=k, n=n)


@pytest.mark.parametrize("types", [(F32, F32), (F64, F64), (BF16, F32), (S32, S32)], ids=str)
@pytest.mark.parametrize(("k", "n"), [(64, 2), (77, 3), (4200, 4), (3001, 2)])
def test_few_columns(types, k, n):
    check_dot("mk,kn", types, m=23, k=k, n=n)


@pytest.mark.parametrize("spec", ["mk,kn", "mk,nk"])
@pytest.mark.parametrize("m", [2, 9])
def test_few_rows_against_a_large_matrix(spec, m):
    check_dot(spec, m=m, k=601, n=1003)


@pytest.mark.parametrize(
    ("spec", "types", "m", "k", "n"),
    [
        ("mk,kn", (F32, F32), 11, 700, 1000),  # read in place
        ("mk,kn", (BF16, F32), 29, 2100, 601),  # split along K
        ("bmk,bnk", (F64, F64), 29, 530, 131),
        ("mk,kn", (S8, S32), 50, 1101, 2003),
    ],
    ids=str,
)
def test_a_large_operand_of_few_rows_is_prefetched(spec, types, m, k, n):
    shapes = shapes_for(spec, types[0], b=3, m=m, k=k, n=n)
    entry = build.trace("main", shapes, lambda x, y: einsum(spec, x, y, types[1]))
    assert ".prefetching" in cpu_code(Module("dot", entry)).text
    check_dot(spec, types, {"threads": 3}, b=3, m=m, k=k, n=n)


@pytest.mark.parametrize(
    ("spec", "runs"),
    [("mk,kn", Runs(20, 32 * 4, 64 * 4)), ("mk,nk", Runs(32, 20 * 4, 50 * 4)), ("mk,pkl", Runs(2, 20 * 64, 50 * 64))],
)
def test_where_a_block_lies(spec, runs):
    dot = Dot(
        einsum(spec, *(build.parameter(i, x) for i, x in enumerate(shapes_for(spec, F32, m=9, k=50, n=64, p=4, l=16))))
    )
    assert Operand(dot, Word(F32), is_left=False).runs(32, 20, 16) == runs


@pytest.mark.parametrize(("dtype", "is_prefetched"), [(S8, True), (BF16, True), (F32, False)], ids=str)
def test_narrow_weights_are_prefetched_as_they_stream_past_a_vector(dtype, is_prefetched):
    def layer(weights, x):
        return einsum("nk,k", build.convert(weights, F32), x)

    shapes = [Shape(dtype, (301, 233)), Shape(F32, (233,))]
    assert ("llvm.prefetch" in cpu_code(build.trace("main", shapes, layer)).text) == is_prefetched
    check(shapes, layer)


@pytest.mark.parametrize(("rows", "kernels"), [(8, 1), (100, 2)])
def test_a_vector_that_many_rows_read_is_transposed_once(rows, kernels):
    def layer(weights, x):
        return einsum("nk,k", weights, build.reshape(build.transpose(x, [1, 0]), [120]))

    shapes = [Shape(F32, (rows, 120)), Shape(F32, (40, 3))]
    assert len(fusions(cpu_code(build.trace("main", shapes, layer)).fused)) == kernels
    check(shapes, layer)


@pytest.mark.parametrize("n", [96, 112, 101])
def test_a_long_epilogue_takes_several_vectors_at_once(n):
    def layer(x, y):
        return einsum("mk,kn", x, y).apply(Op.REMAINDER, 7)

    check(shapes_for("mk,kn", F32, m=200, k=9, n=n), layer, threads=5)


@pytest.mark.parametrize("spec", [",", "k,k", "m,n", "k,kn", "bk,bkn", "bmk,bk", "bmk,bkn"])
def test_thin_and_tiny_dots(spec):
    check_dot(spec, b=67, m=5, k=7, n=6)


@pytest.mark.parametrize(("m", "k", "n"), [(1201, 19, 21), (21, 19, 1201), (21, 5003, 19), (301, 531, 307)])
def test_results_do_not_depend_on_threads(m, k, n):
    entry = build.trace("main", shapes_for("mk,kn", F32, m=m, k=k, n=n), lambda x, y: einsum("mk,kn", x, y))
    x, y = (np.random.default_rng(0).standard_normal(shape.dims, np.float32) for shape in entry.parameter_shapes)
    one, many = (hlow.compile(Module("dot", entry), device="cpu", threads=threads)(x, y)[0] for threads in (1, 13))
    np.testing.assert_array_equal(one, many)
    np.testing.assert_allclose(one, x.astype(float) @ y, atol=2e-7 * k)


def test_a_long_sum_keeps_its_small_terms():
    entry = build.trace("main", shapes_for("mk,kn", F32, m=4, k=1 << 18, n=4), lambda x, y: einsum("mk,kn", x, y))
    x, y = (np.full(shape.dims, 0.1, np.float32) for shape in entry.parameter_shapes)
    (got,) = hlow.compile(Module("dot", entry), device="cpu")(x, y)
    np.testing.assert_allclose(got, x.astype(float) @ y, rtol=1e-5)


@pytest.mark.parametrize("strategy", ["auto", "blas"])
@pytest.mark.parametrize("spec", TRANSPOSITIONS)
@pytest.mark.parametrize("depth", [45, 2101])
def test_producers_and_epilogues_fuse(strategy, spec, depth):
    def layer(x, y, bias):
        dot = einsum(spec, abs(x) - 1, -y) + build.broadcast(bias, (31, 42), [1])
        return dot, build.reshape(dot, (31, 6, 7)).apply(Op.MAXIMUM, 0)

    check([*shapes_for(spec, F32, m=31, k=depth, n=42), Shape(F32, [42])], layer, dot_strategy=strategy)


def test_operands_are_read_through_views():
    def dot(x, y, start):
        rows = make(Op.DYNAMIC_SLICE, x, start, start, dynamic_slice_sizes=(20, 33))
        columns = build.slice_along(make(Op.REVERSE, y, dimensions=(0,)), 1, 3, 24)
        return einsum("mk,kn", rows, columns)

    check([Shape(F32, (300, 290)), Shape(F32, (33, 40)), Shape(U8)], dot)


@pytest.mark.parametrize("n", [64, 37])
@pytest.mark.parametrize("spec", TRANSPOSITIONS)
def test_invariant_operands_are_packed_ahead(spec, n):
    def recurrence(x, w):
        def step(i, x, total, w):
            return [i + 1, x + 1, total + einsum(spec, x, w)]

        state = [build.constant(0, S32), x, build.full(Shape(F32, (11, n)), 0)]
        return build.loop(state, lambda i, *_: i < 5, step, [w])[2]

    check(shapes_for(spec, F32, m=11, k=23, n=n), recurrence)


ATTENTION_SIZES = [(7, 128), (7, 131), (1, 1001)]


def attention(q, k, v):
    scores = einsum("bmd,bnd", q, k)
    peak = build.broadcast(build.reduce(Op.MAXIMUM, scores, [2]), scores.dims, [0, 1])
    return einsum("bmn,bnd", scores - peak, v)


@pytest.mark.parametrize(("heads", "length"), ATTENTION_SIZES)
def test_attention(heads, length):
    check([Shape(F32, (heads, length, 24))] * 3, attention)


@pytest.mark.parametrize(("heads", "length"), ATTENTION_SIZES)
@for_each_target
def test_attention_runs_tile_by_tile(heads, length, target):
    shapes = [Shape(F32, (heads, length, 24))] * 3
    program = cpu_code(build.trace("main", shapes, attention), target=target).program
    assert program.scratch_bytes < Shape(F32, (heads, length, length)).nbytes // 2


@pytest.mark.parametrize("seed", range(60))
def test_any_convolution(seed):
    types = TYPES[seed // 3] if seed % 3 == 0 else (F32, F32)
    shapes, convolve = random_convolution(np.random.default_rng(seed), *types)
    check(shapes, convolve, dot_strategy="naive" if seed % 5 == 0 else "auto")


@pytest.mark.parametrize(("groups", "length", "taps"), [(1, 2501, 301), (101, 9, 3), (2100, 3, 2)])
def test_thin_convolutions_longer_than_their_blocks(groups, length, taps):
    def convolve(x, kernel):
        window, labels = (WindowAxis(taps, 1, taps - 2, 1),), ConvAxes(0, 2, (1,), 1, 2, (0,), 0, 2, (1,))
        return make(
            Op.CONVOLUTION, x, kernel, shape=x.shape, window=window, dim_labels=labels, feature_group_count=groups
        )

    check([Shape(F32, (2, length, groups)), Shape(F32, (taps, 1, groups))], convolve)


@pytest.mark.parametrize("vector_bytes", [16, 64])
@pytest.mark.parametrize(("spec", "n"), [("mk,kn", 70), ("km,nk", 83), ("mk,kn", 7), ("mk,nk", 2)])
def test_other_vector_widths(monkeypatch, vector_bytes, spec, n):
    """LLVM splits vectors that are too wide for this machine, so the tiles of other targets can run here."""
    target = dataclasses.replace(host_target(), vector_bytes=vector_bytes, vector_registers=32)
    monkeypatch.setattr(backend, "host_target", lambda cpu: target)
    check_dot(spec, m=23, k=75, n=n)


@for_each_target
def test_gemms_share_their_microkernels(target):
    def chain(x, y, z):
        return einsum("mk,kn", einsum("mk,kn", x, y), z)

    shapes = [Shape(F32, dims) for dims in ((48, 32), (32, 64), (64, 128))]
    program = cpu_code(build.trace("main", shapes, chain), target=target).program
    assert sum(line.startswith("define") and "@microkernel" in line for line in program.text.splitlines()) == 1


@pytest.mark.parametrize(
    ("triple", "processor", "features", "types", "instruction"),
    [
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "avx512f avx512bw avx2 fma", (F32, F32), "vfmadd231ps\t%zmm"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "avx512f avx512bw avx2 fma", (S8, S32), "vpmaddwd\t%zmm"),
        ("x86_64-unknown-linux-gnu", "x86-64", "", (S8, S32), "pmaddwd"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "neon", (F32, F32), "fmla"),
    ],
)
def test_other_targets_use_their_own_vectors(triple, processor, features, types, instruction):
    target = describe_cpu(triple, processor, frozenset(features.split()))
    shapes = shapes_for("mk,nk", types[0], m=50, k=70, n=90)
    program = cpu_code(build.trace("main", shapes, lambda x, y: einsum("mk,nk", x, y, types[1])), target=target).program
    assert instruction in emit_assembly(program.text, target)
