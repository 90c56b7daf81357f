"""JAX's linear algebra, however it is lowered, against XLA; and XLA:GPU's calls against the ops that they replace."""

import json

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
import scipy.linalg
from jax import lax
from support.calls import ffi, program
from support.matrices import assert_close, check_against_xla, dominant, normal, positive_definite

import hlow

DEVICES = ["interpreter", "cpu"]


def householder(a):
    reflections, taus = jnp.linalg.qr(a, mode="raw")
    products = [
        lax.linalg.ormqr(reflections.mT, taus, c, left=left, transpose=left) for c, left in ((a, True), (a.mT, False))
    ]
    return jnp.linalg.qr(a), jnp.linalg.qr(a.mT), jnp.linalg.qr(a, mode="complete"), products


def singular_values(a):
    """Vectors are unique only up to a phase."""
    u, s, vt = jnp.linalg.svd(a, full_matrices=False)
    return s, abs(u), (u * s[..., None, :]) @ vt, jnp.linalg.svdvals(a.mT), abs(jnp.linalg.svd(a.mT)[0])


def eigh(a):
    results = [lax.linalg.eigh(a, lower=lower, symmetrize_input=False) for lower in (True, False)]
    return [(w, (v * w[..., None, :]) @ v.mT.conj()) for v, w in results]


def tridiagonal_solve(a, **options):
    return lax.linalg.tridiagonal_solve(a[..., 0], a[..., 1], a[..., 2], a, **options)


TALL, SQUARE = (normal, 2, 5, 3), (normal, 2, 4, 4)
FUNCTIONS = {
    "cholesky": (lambda a: jsl.cho_solve(jsl.cho_factor(a), a + 1), positive_definite, 2, 4, 4),
    "lu": (lambda a: (lax.linalg.lu(a), lax.linalg.lu(a.mT)), *TALL),
    "solve": (lambda a: (jnp.linalg.solve(a, a.mT), jnp.linalg.slogdet(a)), dominant, 2, 4, 4),
    "qr": (householder, *TALL),
    "pivoted_qr": (lambda a: lax.linalg.qr(a, pivoting=True), *TALL),
    "eigh": (eigh, *SQUARE),
    "svd": (singular_values, *TALL),
    "gesvd": (lambda a: lax.linalg.svd(a, algorithm=lax.linalg.SvdAlgorithm.QR), *TALL),
    "eig": (lambda a: (lax.linalg.eig(a), jnp.linalg.eigvals(a)), *SQUARE),
    "schur": (lax.linalg.schur, *SQUARE),
    "hessenberg": (lambda a: (lax.linalg.hessenberg(a), lax.linalg.hessenberg(a[..., :1, :1])), *SQUARE),
    "tridiagonal": (lambda a: [lax.linalg.tridiagonal(a, lower=lower) for lower in (True, False)], *SQUARE),
    "tridiagonal_solve": (tridiagonal_solve, *TALL),
    "perturbed_solve": (lambda a: tridiagonal_solve(a, perturb_singular=True), *TALL),
}


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_calls_to_lapack(name, dtype):
    function, matrix, *dims = FUNCTIONS[name]
    check_against_xla(function, matrix(dtype, *dims))


@pytest.mark.parametrize(
    ("platform", "name"),
    [("cuda", name) for name in ("cholesky", "lu", "qr", "eigh", "svd", "tridiagonal", "tridiagonal_solve")]
    + [("tpu", name) for name in ("lu", "qr", "eigh")],
)
def test_calls_for_other_devices(platform, name):
    function, matrix, *dims = FUNCTIONS[name]
    check_against_xla(function, matrix(np.complex64, *dims), platform=platform, devices=["interpreter"])


def test_a_long_permutation():
    check_against_xla(lax.linalg.lu, normal(np.float32, 2, 14, 11), platform="tpu")


def test_updates_of_symmetric_matrices():
    def update(a, w):
        product = lax.linalg.symmetric_product(a, a @ a.T, alpha=2.0, beta=3.0, symmetrize_output=True)
        return lax.linalg.cholesky_update(jnp.triu(a), w), product

    check_against_xla(update, dominant(np.float32, 4, 4), normal(np.float32, 4), platform="cuda")


def test_a_pivot_out_of_range_swaps_nothing():
    run = hlow.compile(program("s32[4]", "cu_lu_pivots_to_permutation", ["s32[3]"]))
    assert run(np.array([2, 9, -1], np.int32))[0].tolist() == [2, 1, 0, 3]


def test_threefry():
    """The answer is the one published with the algorithm, for a key and a counter of zero."""
    text = program("(u32[1], u32[1])", "cu_threefry2x32_ffi", ["u32[1]"] * 4)
    assert [x[0] for x in hlow.compile(text)(*np.zeros((4, 1), np.uint32))] == [0x6B200159, 0x99BA4EFE]


def test_top_k():
    check_against_xla(
        lambda x: lax.approx_min_k(x, 3, reduction_dimension=0), normal(np.float32, 20, 3), platform="tpu"
    )


def test_a_perturbed_solve_of_a_singular_system_finds_its_null_space():
    ones = np.ones(3, np.float32)
    arguments = ones, np.zeros(3, np.float32), ones, np.array([[1], [0], [0]], np.float32)
    (x,) = hlow.compile(hlow.lower(lambda *xs: lax.linalg.tridiagonal_solve(*xs, perturb_singular=True), *arguments))(
        *arguments
    )
    np.testing.assert_allclose(x[:, 0] / x[0, 0], [1, 0, -1], atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_its_neighbours(device, capfd):
    def decompose(a):
        return jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a), jnp.linalg.eigvals(a), lax.linalg.schur(a)[0]

    a = normal(np.float32, 3, 4, 4)
    a[0, 1, 2], a[2, 3, 3] = np.nan, np.inf
    results = hlow.compile(hlow.lower(decompose, a), device=device)(a)
    assert all(np.isnan(x[::2]).all() for x in results)
    assert_close([x[1] for x in results], jax.jit(decompose)(a[1]))
    assert capfd.readouterr() == ("", "")


def test_columns_may_be_fixed_before_pivoting():
    text = program("(f64[5,4], s32[4], f64[4])", "lapack_dgeqp3_ffi", ["f64[5,4]", "s32[4]"])
    a, fixed = normal(np.float64, 5, 4) * [1, 2, 0.1, 9], np.array([0, 0, 1, 0], np.int32)
    want, got = (hlow.compile(text, device=device)(a, fixed) for device in DEVICES)
    assert want[1][:2].tolist() == [3, 4]
    assert_close(got, want)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "target",
    [
        "Sharding",
        "SPMDFullToShardShape",
        "xla.sdy.FuncResultSharding",
        "AssumeGatherIndicesInBound",
        "GatherScatterIndicesBitpacked",
    ],
)
def test_marks_do_nothing(target, device):
    x = normal(np.float32, 3)
    np.testing.assert_array_equal(hlow.compile(program("f32[3]", target, ["f32[3]"]), device=device)(x)[0], x)


def gemm(config, dtype="f32"):
    return program(f"{dtype}[2,2]", "__cublas$gemm", [f"{dtype}[2]"] * 2, f", backend_config={json.dumps(config)}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            program("(f32[3,2], s32[])", "lapack_spotrf_ffi", ["f32[3,2]"], ffi("uplo = 76 : ui8")),
            "expected an operand",
        ),
        (program("(f32[2,2], s32[])", "lapack_spotrf_ffi", ["f32[2,2]"], ffi("uplo = 7 : ui8")), "one of L, U"),
        (program("(f32[2,2], s32[])", "lapack_spotrf_ffi", ["f32[2,2]"]), "uplo must be given"),
        (program("(f32[3,3], s32[2], s32[])", "lapack_sgetrf_ffi", ["f32[3,3]"]), r"the result is .*s32\[3\]"),
        (program("(f32[3], s32[3], s32[])", "lapack_sgetrf_ffi", ["f32[3]"]), "expected matrices"),
        (program("(s32[1,1], s32[1], s32[])", "lapack_sgetrf_ffi", ["s32[1,1]"]), "expected f32"),
        (program("f32[2,3]", "lapack_sorgqr_ffi", ["f32[2,3]", "f32[2]"]), "cannot hold"),
        (program("f32[2,2]", "lapack_sorgqr_ffi", ["f32[2,2]"]), "cannot take 1 operand"),
        (program("f32[2,2]", "Qr", ["(f32[2,2])"]), "must be arrays"),
        (program("f32[2,2]", "lapack_sgehrd_ffi", ["f32[2,2]"], ffi("low = 1 : i32, high = 9 : i32")), "from 1 to 2"),
        (program("f32[4]", "Sharding", ["f32[2]"]), "the result is"),
        (program("f32[2,2]", "__cublas$gemm", ["f32[2,2]"] * 2, ', backend_config="{"'), "not JSON"),
        (program("f32[2,2]", "__cudnn$convForward", ["f32[2,2]"] * 2), "dim_labels"),
        (gemm("[]"), "must be a JSON object"),
        (gemm('{"beta": "much"}'), "beta in backend_config cannot be 'much'"),
        (gemm('{"beta": 1}'), "do not fit 2 operands"),
        (gemm('{"alpha_imag": 1}'), "cannot be scaled by 1j"),
        (gemm('{"alpha_real": 0.5}', "s32"), "cannot be scaled by 0.5"),
        (program("u32[2]", "cu_threefry2x32_ffi", ["s32[2]"] * 4), "expected u32"),
        (program("s32[2]", "cu_lu_pivots_to_permutation", ["f32[2]"]), "vectors of s32"),
        (program("f32[2,2]", "cu_cholesky_update_ffi", ["f32[2,2]", "f32[3]"]), "cannot update"),
        (program("f32[2,2]", "tridiagonal_solve_perturbed_ffi", ["f32[3]"] * 3 + ["f32[2,2]"]), "cannot solve"),
        (program("f32[2]", "ApproxTopK", ["f32[4]", "f32[]"], ffi("reduction_dim = 0 : i64")), "one comparator"),
        (program("(f32[2,2], f32[2])", "Eigh", ["f32[2,2]"]), "lower,sort"),
    ],
    ids=lambda x: x if len(x) < 40 else "",
)
def test_malformed_calls_are_refused(text, message):
    with pytest.raises(hlow.ShapeError, match=message):
        hlow.compile(text, device="cpu")


def run_gpu_call(target, want, *arrays, attributes="", **settings):
    shapes = [f"f32{list(x.shape)}" for x in arrays]
    config = f"{attributes}, backend_config={json.dumps(settings)}"
    text = program(f"(f32{list(want.shape)}, u8[8])", target, shapes, config)
    assert_close(hlow.compile(text, device="interpreter")(*arrays)[:1], [want])


def test_cublas_gemms():
    a, b, c, bias = (normal(np.float32, *dims) for dims in [(4, 3), (4, 5), (3, 5), (5,)])
    numbers = {"lhs_contracting_dimensions": ["0"], "rhs_contracting_dimensions": ["0"]}
    gemm = {"alpha_real": 2, "beta": 0.5, "dot_dimension_numbers": numbers}
    run_gpu_call("__cublas$gemm", 2 * a.T @ b + c / 2, a, b, c, gemm_backend_config=gemm)
    fused = gemm | {"beta": 0, "epilogue": "BIAS_GELU"}
    run_gpu_call("__cublas$lt$matmul", jax.nn.gelu(2 * a.T @ b + bias), a, b, bias, gemm_backend_config=fused)


def test_cublas_triangular_solve():
    a, b = np.tril(dominant(np.float32, 3, 3)), normal(np.float32, 3, 2)
    options = {"left_side": True, "lower": True, "transpose_a": "TRANSPOSE"}
    run_gpu_call("__cublas$triangularSolve", np.linalg.solve(a.T, b), a, b, **options)


def test_cusolver_eigenvalues_are_packed_as_complex_numbers():
    result = "(f32[2,2], c64[2], f32[2,2], f32[2,2], s32[])"
    text = program(result, "cusolver_geev_ffi", ["f32[2,2]"], ffi("left = false, right = false"))
    assert_close(hlow.compile(text, device="cpu")(np.float32([[1, -2], [2, 1]]))[1:2], [np.complex64([1 + 2j, 1 - 2j])])


def test_cusolver_cholesky():
    a = positive_definite(np.float32, 3, 3)
    text = program("(f32[3,3], f32[4], s32[])", "__cusolver$cholesky", ["f32[3,3]"], ', backend_config={"lower":true}')
    assert_close([np.tril(hlow.compile(text, device="interpreter")(a)[0])], [np.linalg.cholesky(a)])


def test_cudnn_convolutions():
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (2, 1), [(1, 1), (2, 2)], rhs_dilation=(1, 2), feature_group_count=2)

    x, w, bias = normal(np.float32, 2, 4, 8, 7), normal(np.float32, 6, 2, 3, 2), normal(np.float32, 6)
    y, pull_back = jax.vjp(convolve, x, w)
    dy = normal(np.float32, *y.shape)
    dx, dw = pull_back(dy)
    window = "window={size=3x2 stride=2x1 pad=1_1x2_2 rhs_dilate=1x2}"
    attributes = f", {window}, dim_labels=bf01_oi01->bf01, feature_group_count=2"
    run_gpu_call("__cudnn$convForward", y, x, w, attributes=attributes)
    run_gpu_call("__cudnn$convBackwardInput", dx, dy, w, attributes=attributes)
    run_gpu_call("__cudnn$convBackwardFilter", dw, x, dy, attributes=attributes)
    fused = {"activation_mode": "kRelu", "conv_result_scale": 2, "side_input_scale": 3}
    want = jax.nn.relu(2 * y + 3 * dy + bias[:, None, None])
    run_gpu_call(
        "__cudnn$convBiasActivationForward",
        want,
        x,
        w,
        bias,
        dy,
        attributes=attributes,
        cudnn_conv_backend_config=fused,
    )


def lu_in_layouts(a, operand, result):
    shapes = [jax.ShapeDtypeStruct(a.shape[:n], t) for n, t in ((3, np.float32), (2, np.int32), (1, np.int32))]
    call = jax.ffi.ffi_call("lapack_sgetrf_ffi", shapes, input_layouts=[operand], output_layouts=[result, None, None])
    return hlow.compile(hlow.lower(call, a), "interpreter")(a)[0]


@pytest.mark.parametrize("operand", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
@pytest.mark.parametrize("result", [(0, 1, 2), (1, 2, 0), (0, 2, 1)])
def test_lapack_takes_memory_for_column_major_whatever_its_layout(operand, result):
    a = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(np.float32)
    seen = a.transpose(operand).reshape(2, 3, 3).mT
    memory = np.stack([scipy.linalg.lu_factor(each)[0].T for each in seen])
    np.testing.assert_allclose(lu_in_layouts(a, operand, result).transpose(result).ravel(), memory.ravel(), rtol=1e-5)


def test_an_axis_of_one_element_may_be_anywhere_in_a_layout():
    a = np.float32([[[4, 2], [1, 3]]])
    assert lu_in_layouts(a, (2, 1, 0), (0, 2, 1)).tolist() == [[[4, 2], [0.25, 2.5]]]


@pytest.mark.parametrize(("order", "kind", "wanted"), [("TOTAL", ", type=TOTALORDER", [2, 0]), ("PARTIAL", "", [0, 2])])
def test_top_k_keeps_the_order_that_its_settings_name(order, kind, wanted):
    text = f"""HloModule m
    greater {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=GT{kind} }}
    ENTRY main {{
      x = f32[3] parameter(0)
      ROOT y = (f32[2], s32[2]) custom-call(x), custom_call_target="TopK", called_computations={{greater}},
        backend_config={{is_stable = true, order = "{order}"}}
    }}"""
    for spelling in text, str(hlow.parse(text)):
        assert hlow.compile(spelling, "interpreter")(np.float32([-0.0, -1, 0]))[1].tolist() == wanted


def test_a_control_dependency_changes_no_value():
    """JAX gives a future the layout of a scalar."""
    text = """func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
        stablehlo.custom_call @control_dep(%x) {
            has_side_effect = true, operand_layouts = [dense<> : tensor<0xindex>], result_layouts = []
        } : (tensor<2xf32>) -> ()
        return %x : tensor<2xf32>
    }"""
    assert hlow.compile(text, "interpreter")(np.float32([1, 2]))[0].tolist() == [1, 2]
