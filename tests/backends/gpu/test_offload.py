"""The GEMM rewriter and epilogue fusion: the descriptions, and what the simulator and the mocks make of them.

Arguments are small whole numbers, so every sum is exact, in TF32 too.
"""

import random

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax, vjp
from jax import numpy as jnp
from support.gpu_programs import Case, arguments_for
from support.pipeline import compilation_of

import hlow
from hlow.backends.gpu import backend, pipeline
from hlow.backends.gpu.descriptions import ProblemDescription, ProblemKind, View
from hlow.backends.gpu.emitters.program import library_call_of
from hlow.backends.gpu.targets import SM_80
from hlow.ir import Op
from hlow.ir.dtypes import F32


def lowered(function, *shapes, dtype=np.float32):
    return hlow.lower(function, *[np.zeros(dims, dtype) for dims in shapes])


def offloaded(module, **options):
    """The descriptions, and how many generated kernels are left."""
    compilation = compilation_of(module, **{"dot_strategy": "blas", "matmul_precision": "highest"} | options)
    fused = compilation.run(pipeline.passes(compilation, SM_80, pipeline.VendorLibraries(accepts=lambda _: True)))
    calls = [library_call_of(x) for x in fused.nodes if x.op is Op.FUSION]
    return [x.attrs["description"] for x in calls if x], calls.count(None)


def check(module, device, magnitude=2, **options):
    arguments = [x + 1j * np.flip(x) if x.dtype.kind == "c" else x for x in arguments_for(module, magnitude)]
    results = hlow.compile(module, device, **{"dot_strategy": "blas"} | options)(*arguments)
    for got, want in zip(results, hlow.compile(module, "interpreter")(*arguments), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def real_driver():
    return backend.BACKEND.driver_of("cuda:0")


def einsum(text):
    return lambda a, b: jnp.einsum(text, a, b)


def relu(x):
    return jnp.maximum(x, 0)


def conv(x, w, strides=(1, 1), padding="SAME", labels=("NHWC", "HWIO", "NHWC"), **more):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=labels, **more)


def with_gradients(function):
    def all_three(x, w):
        y, back = vjp(function, x, w)
        return y, *back(jnp.clip(y, -1, 1))

    return all_three


A, B, C, PLAIN = (5, 8), (8, 6), (5, 6), "f32[1,5,8]/(40,8,1) x f32[1,8,6]/(48,6,1)"
X, W, Y = (2, 7, 6, 4), (3, 2, 4, 5), (2, 7, 6, 5)
CONV = "f32[2,4,7,6]/(168,1,24,4) x f32[5,4,3,2]/(24,1,8,4) (1, 1, 1, 1) (0, 1, 1, 1)"
NCHW = ("NCHW", "OIHW", "NCHW")

# A function, its arguments' shapes, the descriptions, and the number of other kernels.
PROGRAMS = {
    "plain": (jnp.matmul, [A, B], [PLAIN], 0),
    "transposed operands": (lambda a, b: a.T @ b.T, [(8, 5), (6, 8)], ["f32[1,5,8]/(40,1,5) x f32[1,8,6]/(48,1,8)"], 0),
    "transposed result": (lambda a, b: (a @ b).T, [A, B], ["f32[1,6,8]/(48,1,6) x f32[1,8,5]/(40,1,8)"], 0),
    "heads in the middle": (
        einsum("qhd,khd->hqk"),
        [(5, 3, 8), (6, 3, 8)],
        ["f32[3,5,8]/(8,24,1) x f32[3,8,6]/(8,1,24)"],
        0,
    ),
    "axes that merge": (einsum("abij,ijc->abc"), [(5, 1, 2, 4), (2, 4, 6)], [PLAIN], 0),
    "axes that do not": (
        lambda a, b: lax.dot_general(a, b, (([0, 2], [0, 1]), ([], []))),
        [(2, 5, 4), (2, 4, 6)],
        [PLAIN],
        1,
    ),
    "all of an epilogue": (
        lambda a, b, c, bias: relu(a @ b * 2 + bias + c * 3),
        [A, B, C, (6,)],
        [f"relu(2.0 * {PLAIN} + 3.0 * side + bias)"],
        0,
    ),
    "taken from": (lambda a, b, c: c - a @ b, [A, B, C], [f"-1.0 * {PLAIN} + 1.0 * side"], 0),
    "less a side input": (lambda a, b, c: a @ b - c, [A, B, C], [f"{PLAIN} + -1.0 * side"], 0),
    "two dots summed": (lambda a, b, c, d: a @ b + c @ d, [A, B, A, B], [PLAIN, f"{PLAIN} + 1.0 * side"], 0),
    "bias of two axes": (lambda a, b, c: (a @ b).reshape(5, 2, 3) + c, [A, B, (2, 3)], [f"{PLAIN} + bias"], 0),
    "bias along rows": (
        lambda a, b, c: a @ b + c[:, None],
        [(6, 8), B, (6,)],
        [PLAIN.replace("5,8]/(40", "6,8]/(48")],
        1,
    ),
    "bias across a reshape": (lambda a, b, c: (a @ b).reshape(6, 5) + c[:, None], [A, B, (6,)], [PLAIN], 1),
    "scale after a bias": (lambda a, b, c: (a @ b + c) * 3, [A, B, (6,)], [f"{PLAIN} + bias"], 1),
    "bias after a relu": (lambda a, b, c: relu(a @ b) + c, [A, B, (6,)], [f"relu({PLAIN})"], 1),
    "scale of zero": (lambda a, b: a @ b * 0, [A, B], [PLAIN], 1),
    "used twice": (lambda a, b: (lambda d: (d, relu(d)))(a @ b), [A, B], [PLAIN], 1),
    "added to itself": (lambda a, b: (lambda d: d + d)(a @ b), [A, B], [PLAIN], 1),
    "thin": (jnp.matmul, [A, (8,)], [], 1),
    "convolution": (conv, [X, W], [CONV], 1),
    "fused convolution": (
        lambda x, w, bias, side: relu(conv(x, w) + bias + side),
        [X, W, (5,), Y],
        [f"relu({CONV} + 1.0 * side + bias)"],
        1,
    ),
    "fused convolution with features first": (
        lambda x, w, bias, side: relu(conv(x, w, labels=NCHW) + bias[:, None, None] + side),
        [(2, 4, 7, 6), (5, 4, 3, 2), (5,), (2, 5, 7, 6)],
        [f"relu({CONV} + 1.0 * side + bias)"],
        4,
    ),
    "convolution that crops": (lambda x, w: conv(x, w, padding=[(-1, 0), (0, 0)]), [X, W], [], 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_matmul_is_described_and_computed_from_that(name, cuda):
    function, shapes, descriptions, kernels = PROGRAMS[name]
    module = lowered(function, *shapes)
    found, left = offloaded(module)
    assert (list(map(str, found)), left) == (descriptions, kernels)
    check(module, "cuda-sim")
    check(module, "cuda")


@pytest.mark.parametrize(
    ("given", "made", "compute"),
    [
        ("f32", "f32", "32F_FAST_TF32"),
        ("f16", "f16", "32F"),
        ("bf16", "bf16", "32F"),
        ("bf16", "f32", "32F"),
        ("f64", "f64", "64F"),
        ("c64", "c64", "32F_FAST_TF32"),
        ("c128", "c128", "64F"),
        ("s8", "s32", "32I"),
        ("s32", "s32", None),
    ],
)
def test_each_type_has_its_arithmetic(given, made, compute, cuda):
    body = f"""a = {given}[5,8] parameter(0); b = {given}[8,6] parameter(1)
        ROOT d = {made}[5,6] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"""
    for device in ("cuda-sim", "cuda"):
        check(hlow.parse(Case(body, set()).text), device)
    if cuda:
        used = [x.compute_type.name for x in cuda.libraries["cublasLt"].operations]
        assert used == ([f"COMPUTE_{compute}"] if compute else [])


NARROW = PLAIN.replace("f32", "bf16")


def wide(x):
    return x.astype(np.float32)


def wide_dot(a, b):
    return jnp.matmul(a, b, preferred_element_type=np.float32)


@pytest.mark.parametrize(
    ("function", "description", "kernels"),
    [
        (lambda a, b, c, d: relu(a @ b), f"relu({NARROW})", 0),
        (lambda a, b, c, d: relu(a @ b + c), NARROW, 1),
        (lambda a, b, c, d: wide_dot(a, b) + wide(c), f"{NARROW} + bias as f32", 1),
        (
            lambda a, b, c, d: relu(wide_dot(a, b) * 3 + wide(d) * 2 + wide(c)).astype(a.dtype),
            f"relu(3.0 * {NARROW} + 2.0 * side + bias)",
            0,
        ),
        (lambda a, b, c, d: relu((wide_dot(a, b) + wide(c)).astype(a.dtype)), f"relu({NARROW} + bias)", 0),
        (lambda a, b, c, d: (wide_dot(a, b) + wide(c) / 4).astype(a.dtype), f"{NARROW} + bias as f32", 2),
    ],
)
def test_narrow_floats_round_just_where_the_program_says(function, description, kernels, cuda):
    module = lowered(function, A, B, (6,), C, dtype=ml_dtypes.bfloat16)
    found, left = offloaded(module)
    assert (list(map(str, found)), left) == ([description], kernels)
    for device in ("cuda-sim", "cuda"):
        check(module, device, magnitude=60)


@pytest.mark.parametrize(("dtype", "large"), [(ml_dtypes.bfloat16, 256), (np.float16, 2048)])
@pytest.mark.parametrize("excess", [False, True])
def test_excess_precision_lets_a_narrow_matmul_round_once(dtype, large, excess, cuda):
    a, b, bias = np.ones((16, 16), dtype), np.zeros((16, 16), dtype), np.ones(16, dtype)
    b[0], b[1] = large, 1  # their sum is a tie, which rounds down
    module = hlow.lower(lambda a, b, bias: a @ b + bias, a, b, bias)
    for device in ("cuda-sim", "cuda"):
        (got,) = hlow.compile(module, device, dot_strategy="blas", excess_precision=excess)(a, b, bias)
        assert (np.asarray(got) == large + 2 * excess).all()


def test_a_narrow_convolution_with_a_wide_result_is_done_in_f32_if_it_must_be(cuda):
    module = lowered(lambda x, w: conv(x, w, preferred_element_type=np.float32), X, W, dtype=np.float16)
    if cuda:
        cuda.libraries["cudnn"].refuses = lambda graph: "float16" in graph.types
    check(module, "cuda", magnitude=60, matmul_precision="highest")
    assert not cuda or [x.types for x in cuda.libraries["cudnn"].graphs] == [["float32"] * 2]


GEMM = """a = {0}[5,8] parameter(0); b = {0}[8,6] parameter(1); c = {0}[5,6] parameter(2); bias = {0}[6] parameter(3)
    ROOT y = {0}[5,6] custom-call(a, b, c, bias), custom_call_target="__cublas$lt$matmul", backend_config={{
      "alpha_real": 2, "beta": 1, "epilogue": "BIAS_RELU", "precision_config": {{"algorithm": "{1}"}},
      "dot_dimension_numbers": {{"lhs_contracting_dimensions": ["1"], "rhs_contracting_dimensions": ["0"]}}}}"""
FUSED_CONV = """x = {0}[2,7,6,4] parameter(0); w = {0}[5,3,2,4] parameter(1); bias = {0}[5] parameter(2)
    ROOT y = {0}[2,7,6,5] custom-call(x, w, bias), window={{size=3x2 pad=1_1x0_1}}, dim_labels=b01f_o01i->b01f,
      custom_call_target="__cudnn$convBiasActivationForward", operand_precision={{{1},{1}}},
      backend_config={{"conv_result_scale": 1, "activation_mode": "kRelu"}}"""


@pytest.mark.parametrize(
    ("body", "description"),
    [
        (GEMM.format("bf16", "ALG_UNSET"), f"relu(2.0 * {NARROW} + 1.0 * side + bias)"),
        (GEMM.format("f32", "ALG_UNSET"), f"relu(2.0 * {PLAIN} in tf32 + 1.0 * side + bias)"),
        (GEMM.format("f32", "ALG_DOT_F32_F32_F32"), f"relu(2.0 * {PLAIN} + 1.0 * side + bias)"),
        (FUSED_CONV.format("f16", "default"), f"relu({CONV.replace('f32', 'f16')} + bias)"),
        (FUSED_CONV.format("f32", "default"), f"relu({CONV} in tf32 + bias)"),
        (FUSED_CONV.format("f32", "highest"), f"relu({CONV} + bias)"),
    ],
    ids=range(6),
)
def test_a_call_in_a_dump_of_xlas_is_one_library_call_again(body, description, cuda):
    module = hlow.parse(Case(body, set()).text)
    found, kernels = offloaded(module, matmul_precision="default")
    assert (list(map(str, found)), kernels) == ([description], 0)
    for device in ("cuda-sim", "cuda"):
        check(module, device)


def gelu_as_papers_have_it(x, cubic=0.044715):
    return 0.5 * x * (1 + jnp.tanh(np.float32(np.sqrt(2 / np.pi)) * (cubic * x * x * x + x)))


@pytest.mark.parametrize(
    ("function", "options", "description"),
    [
        (jax.nn.gelu, {}, f"gelu({PLAIN} in tf32 + bias)"),
        (gelu_as_papers_have_it, {}, f"gelu({PLAIN} in tf32 + bias)"),
        (lambda x: jax.nn.gelu(x * 1) + 1, {}, f"gelu({PLAIN} in tf32 + bias)"),
        (jax.nn.gelu, {"matmul_precision": "highest"}, f"{PLAIN} + bias"),
        (lambda x: jax.nn.gelu(x, approximate=False), {}, f"{PLAIN} in tf32 + bias"),
        (lambda x: gelu_as_papers_have_it(x, 0.0447), {}, f"{PLAIN} in tf32 + bias"),
        (lambda x: jax.nn.gelu(x) + x, {}, f"{PLAIN} in tf32 + bias"),
        (lambda x: (jax.nn.gelu(x), x**3), {}, f"{PLAIN} in tf32 + bias"),
    ],
)
def test_gelu_is_taken_where_the_matmul_may_be_approximate(function, options, description, cuda):
    module = lowered(lambda a, b, c: function(a @ b + c), A, B, (6,))
    options = {"dot_strategy": "blas", "matmul_precision": "default"} | options
    assert list(map(str, offloaded(module, **options)[0])) == [description]
    arguments = [x / 2 for x in arguments_for(module, 2)]
    want = hlow.compile(module, "interpreter")(*arguments)
    np.testing.assert_allclose(hlow.compile(module, "cuda-sim", **options)(*arguments), want, atol=1e-6)
    np.testing.assert_allclose(hlow.compile(module, "cuda", **options)(*arguments), want, rtol=2**-10, atol=2**-10)


@pytest.mark.parametrize(
    ("dtype", "excess", "activation"),
    [(ml_dtypes.bfloat16, False, ""), (ml_dtypes.bfloat16, True, "gelu"), (np.float16, True, "gelu"), ("f8", True, "")],
)
def test_gelu_of_other_types(dtype, excess, activation):
    with jax.enable_x64():
        module = lowered(lambda a, b: jax.nn.gelu(a @ b), A, B, dtype=dtype)
    (found,), kernels = offloaded(module, matmul_precision="default", excess_precision=excess)
    assert (found.activation, kernels) == (activation, not activation)


@pytest.mark.parametrize(
    ("asked", "option", "exact"), [(None, "default", False), ("highest", "default", True), (None, "highest", True)]
)
def test_tf32_is_used_unless_the_program_or_the_option_forbids_it(asked, option, exact, gpu):
    a, b = np.full(A, 1 + 2.0**-15, np.float32), np.ones(B, np.float32)
    options = {"dot_strategy": "blas", "matmul_precision": option}
    module = hlow.lower(lambda a, b: jnp.matmul(a, b, precision=asked), a, b)
    assert np.asarray(hlow.compile(module, "cuda-sim", **options)(a, b)[0])[0, 0] == 8 + exact * 2.0**-12
    check(lowered(lambda x, w: conv(x, w, precision=asked), X, W), "cuda", **options)
    assert ("TENSOR_CORE" in gpu.libraries["cudnn"].graphs[0].barred) == exact


def test_only_large_matmuls_go_to_a_library_unless_asked():
    small, large = lowered(jnp.matmul, A, B), lowered(jnp.matmul, (128, 128), (128, 128))
    counts = [
        len(offloaded(x, dot_strategy=how)[0]) for x, how in ((small, "auto"), (large, "auto"), (large, "packed"))
    ]
    assert counts == [0, 1, 0]


def test_very_many_or_tiny_matrices_are_left_to_a_generated_kernel(cuda):
    assert not offloaded(lowered(jnp.matmul, (9999, 6, 6), (9999, 6, 6)), dot_strategy="auto")[0]
    a, b = (View(F32, (n, 16, 16), (256, 16, 1)) for n in (65535, 65536))
    assert [real_driver().accepts(ProblemDescription(ProblemKind.MATMUL, x, x, x)) for x in (a, b)] == [True, False]


def test_a_convolution_in_a_loop_is_a_node_of_its_graph(cuda):
    def trip(x, w):
        return jnp.fft.fft(conv(x, w) % 3, axis=-1).real.round() % 2

    check(lowered(lambda x, w: lax.fori_loop(0, 9, lambda i, x: trip(x, w), x), X, (3, 2, 4, 4)), "cuda")


def test_a_matmul_in_a_loop_is_a_node_of_its_graph(cuda):
    module = lowered(lambda x, w, b: lax.fori_loop(0, 19, lambda i, x: relu(x @ w + b) % 3, x), A, (8, 8), (8,))
    check(module, "cuda-sim")
    check(module, "cuda")
    assert not cuda or (cuda.count("cuGraphLaunch") == 1 and cuda.count("cuGraphAddNode") == 1)


@pytest.mark.parametrize(
    ("shapes", "window"),
    [
        ([X, W], {}),
        ([(2, 9, 8, 4), W], {"strides": (2, 3), "padding": "VALID"}),
        ([(2, 9, 8, 8), (3, 2, 4, 10)], {"strides": (2, 1), "feature_group_count": 2, "rhs_dilation": (1, 2)}),
        ([(2, 4, 11), (5, 4, 3)], {"strides": (2,), "labels": ("NCH", "OIH", "NCH")}),
        ([(1, 4, 5, 4, 6), (5, 4, 2, 1, 3)], {"strides": (1, 1, 2), "labels": ("NCHWD", "OIHWD", "NCHWD")}),
    ],
)
def test_gradients_of_a_convolution_are_recognised(shapes, window, cuda):
    module = lowered(with_gradients(lambda x, w: conv(x, w, **window)), *shapes)
    is_strided = max(window.get("strides", [1])) > 1  # if not, the input's gradient is a plain convolution
    kind, op = ("input_gradient", "dgrad") if is_strided else ("convolution", "fprop")
    assert sorted(x.kind for x in offloaded(module)[0]) == sorted(["convolution", "filter_gradient", kind])
    check(module, "cuda-sim")
    check(module, "cuda")
    assert not cuda or sorted(x.ops for x in cuda.libraries["cudnn"].graphs) == [[op], ["fprop"], ["wgrad"]]


def random_convolution(random):
    rank, groups, by_batch = random.randint(1, 2), random.choice([1, 1, 2]), random.random() < 0.3
    labels = ["".join(random.sample(x + "01"[:rank], rank + 2)) for x in ("bf", "io", "bf")]
    axes = [
        [random.randint(1, 5), *random.choices([1, 1, 2, 3], k=3), *random.choices(range(-1, 4), k=2)]
        for _ in range(rank)
    ]
    size, stride, lhs_dilation, dilation, low, high = zip(*axes)
    lhs_dilation, stride = random.choice([(lhs_dilation, [1] * rank), ([1] * rank, stride)])
    lengths = [(n - 1) * d + random.randint(3, 6) for n, d in zip(size, dilation)]
    points = [
        ((n - 1) * g + lo + hi - (k - 1) * d) // s + 1
        for n, g, lo, hi, k, d, s in zip(lengths, lhs_dilation, low, high, size, dilation, stride)
    ]
    leading = [(2 * groups, 3) if by_batch else (2, 3 * groups), (3, 4 * groups), (2, 4 * groups)]
    x, w, y = (
        str([dict(zip(names + "01", (*first, *rest)))[c] for c in label])
        for names, first, rest, label in zip(("bf", "io", "bf"), leading, (lengths, size, points), labels)
    )
    fields = {"size": size, "stride": stride, "lhs_dilate": lhs_dilation, "rhs_dilate": dilation}
    fields |= {"pad": [f"{a}_{b}" for a, b in zip(low, high)], "rhs_reversal": random.choices([0, 1], k=rank)}
    window = " ".join(f"{name}={'x'.join(map(str, values))}" for name, values in fields.items())
    return f"""x = f32{x} parameter(0); w = f32{w} parameter(1)
        ROOT y = f32{y} convolution(x, w), window={{{window}}}, dim_labels={labels[0]}_{labels[1]}->{labels[2]},
            {"batch" if by_batch else "feature"}_group_count={groups}"""


def test_random_convolutions():
    kinds = set()
    for seed in range(40):
        module = hlow.parse(Case(random_convolution(random.Random(seed)), set()).text)
        if found := offloaded(module)[0]:
            kinds.add(found[0].kind)
            check(module, "cuda-sim")
    assert len(kinds) == 3


@pytest.mark.parametrize("seed", range(16))
def test_random_dots(seed, cuda):
    chance = random.Random(seed)
    sizes = {x: chance.choice([1, 2, 3]) for x in "abijk"} | {"m": 4, "n": 5, "d": 6}
    lhs, rhs, result = ("".join(chance.sample(x, len(x))) for x in ("abimkd", "abjnkd", "abimjn"))
    shapes = [[sizes[x] for x in names] for names in (lhs, rhs, result, chance.choice("mn"))]

    def function(a, b, side, bias):
        axes = [i for i, x in enumerate(result) if sizes[x] == bias.size]
        return jnp.einsum(f"{lhs},{rhs}->{result}", a, b) + lax.broadcast_in_dim(bias, side.shape, axes) + side

    check(lowered(function, *shapes), "cuda")
    assert not cuda or len(cuda.libraries["cublasLt"].operations) == 1


FUSED = {"cublasLt": "all of an epilogue", "cudnn": "fused convolution"}
on_each_library = pytest.mark.parametrize("library", FUSED)


def fused_program(library):
    return lowered(PROGRAMS[FUSED[library]][0], *PROGRAMS[FUSED[library]][1])


@on_each_library
def test_what_a_library_refuses_is_a_generated_kernel(library, gpu):
    gpu.libraries[library].refuses = lambda _: True
    check(fused_program(library), "cuda")
    assert gpu.clock == 0 and gpu.count("cuLaunchKernel") == 1


def test_an_epilogue_that_is_refused_is_cut_short(gpu):
    gpu.libraries["cudnn"].refuses = lambda graph: len(graph.ops) > 2
    check(fused_program("cudnn"), "cuda")
    assert [x.ops for x in gpu.libraries["cudnn"].graphs] == [["fprop", "add"]]


@on_each_library
@pytest.mark.parametrize("keeps_nan", [True, False])
def test_a_nan_survives_whatever_the_relu_of_a_library_does(library, keeps_nan, gpu):
    gpu.libraries[library].keeps_nan, module = keeps_nan, fused_program(library)
    first, *others = arguments_for(module)
    first.flat[0] = np.nan
    got, want = (hlow.compile(module, on, dot_strategy="blas")(first, *others)[0] for on in ("cuda", "interpreter"))
    np.testing.assert_array_equal(got, want)
    assert np.isnan(want).any() and gpu.count("cuLaunchKernel") == (library == "cudnn") + (not keeps_nan)


@on_each_library
@pytest.mark.parametrize("autotune", [False, True])
def test_autotuning_takes_the_quickest_algorithm(library, autotune, gpu):
    check(fused_program(library), "cuda", autotune=autotune)
    assert gpu.libraries[library].last_algorithm == autotune and not gpu.events


@pytest.mark.parametrize(("library", "wheel"), [("cublasLt", r"nvmath-python\[cu13"), ("cudnn", "nvidia-cudnn-cu13")])
def test_a_library_that_is_old_or_missing_is_named(library, wheel, gpu):
    gpu.libraries[library].version = 8900
    with pytest.raises(hlow.DeviceError, match=f"cannot be used .its version is 8900.*: pip install .*{wheel}"):
        check(fused_program(library), "cuda")
    del gpu.libraries[library]
    with pytest.raises(hlow.DeviceError, match=f'No module named .*: pip install .*{wheel}.*dot_strategy="packed"'):
        check(fused_program(library), "cuda")
    check(fused_program(library), "cuda", dot_strategy="packed")


def test_a_failure_that_is_no_refusal_is_reported(gpu):
    module = lowered(jnp.matmul, A, B)
    run = hlow.compile(module, "cuda", dot_strategy="blas")
    gpu.libraries["cublasLt"].failure = "INTERNAL_ERROR"
    with pytest.raises(hlow.ExecutionError, match="matmul failed: INTERNAL_ERROR"):
        run(*arguments_for(module))
    with pytest.raises(hlow.ExecutionError, match="matmul failed: INTERNAL_ERROR"):
        check(fused_program("cublasLt"), "cuda")


@pytest.mark.parametrize("autotune", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
def test_the_libraries_take_the_matmuls_of_a_network(dtype, autotune, cuda):
    with jax.enable_x64():
        dots = lowered(with_gradients(jnp.matmul), (2, 32, 48), (2, 48, 16), dtype=dtype)
        convolutions = lowered(with_gradients(conv), (2, 6, 6, 8), (3, 3, 8, 8), dtype=dtype)
    for module in (dots, convolutions):
        found = offloaded(module, autotune=autotune, matmul_precision="default")[0]
        assert len(found) == 3 and all(map(real_driver().accepts, found))
        check(module, "cuda", magnitude=1, autotune=autotune)
