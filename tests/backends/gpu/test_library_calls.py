"""Transforms and factorisations on `cuda`. Factors that are not unique are compared by what they multiply back to."""

import jax
import numpy as np
import pytest
from jax import numpy as jnp
from jax.lax import linalg
from support.gpu_programs import Case

import hlow


def hermitian(a):
    return a @ a.conj().mT + jnp.eye(a.shape[-2], dtype=a.dtype)


def from_svd(a, **options):
    u, s, vt = jnp.linalg.svd(a, **options)
    return s, u[..., : s.shape[-1]] * s[..., None, :] @ vt[..., : s.shape[-1], :], u.conj().mT @ u


def from_eigh(a):
    w, v = jnp.linalg.eigh(hermitian(a))
    return w, v * w[..., None, :] @ v.conj().mT


def from_qr(a):
    q, r = jnp.linalg.qr(a)
    return q @ r, abs(r)


def from_eig(a):
    w, v = jnp.linalg.eig(a[..., :10])
    return jnp.sort(abs(w)), v * w[..., None, :] @ jnp.linalg.inv(v)


def from_schur(a):
    t, z = linalg.schur(a[..., :10])
    return z @ t @ z.conj().mT, jnp.tril(t, -2)


IN_LIBRARIES = {
    "fft": lambda a: (jnp.fft.fft2(a), jnp.fft.ifft(a), jnp.fft.rfft2(a.real), jnp.fft.irfft(a + 1j, 13)),
    "cholesky": lambda a: jnp.linalg.cholesky(hermitian(a)),
    "solve": lambda a: linalg.triangular_solve(hermitian(a), a, left_side=True, transpose_a=True, conjugate_a=True),
    "lu": lambda a: (jnp.linalg.solve(hermitian(a), a), jnp.matmul(*jax.scipy.linalg.lu(a[0], permute_l=True))),
    "qr": from_qr,
    "ormqr": lambda a: linalg.ormqr(a.mT, a[..., 0] / 9, a, left=False, transpose=True),
    "eigh": from_eigh,
    "tridiagonal": lambda a: [abs(x) for x in linalg.tridiagonal(hermitian(a))[1:3]],
    "svd": lambda a: (from_svd(a), from_svd(a.mT, full_matrices=False), jnp.linalg.svdvals(a)),
}
ON_THE_HOST = {
    "eig": from_eig,
    "schur": from_schur,
    "hessenberg": lambda a: linalg.hessenberg(a[..., :10]),
    "pivoted qr": lambda a: linalg.qr(a, pivoting=True),
    "tridiagonal solve": lambda a: linalg.tridiagonal_solve(a[..., 0], a[..., 1] + 9, a[..., 2], a),
}


def matrices(dtype, *dims):
    parts = np.random.default_rng(0).normal(size=(2, *dims))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def check(function, a):
    with jax.enable_x64():
        module = hlow.lower(function, a)
    results = (hlow.compile(module, device, matmul_precision="highest")(a) for device in ("cuda", "interpreter"))
    for got, want in zip(*results, strict=True):
        np.testing.assert_allclose(got, want, atol=300 * np.finfo(a.dtype).eps * np.abs(want).max(), equal_nan=False)


@pytest.mark.parametrize(("dtype", "batch"), [("f4", 2), ("c8", 2), ("f8", 1), ("c16", 1)])
@pytest.mark.parametrize("name", IN_LIBRARIES)
def test_a_solver_or_fft_is_a_call_to_a_library(name, dtype, batch, cuda):
    check(IN_LIBRARIES[name], matrices(dtype, batch, 10, 14))
    if cuda:
        calls = [x for library in cuda.libraries.values() for x in library.calls]
        assert calls and any("_batched" in x for x in calls) == (batch > 1 and name in ("cholesky", "solve", "lu"))
        assert name != "solve" or not cuda.libraries["cusolverDn"].calls


@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.parametrize("name", ON_THE_HOST)
def test_a_solver_that_no_library_has_runs_on_the_host(name, dtype, cuda):
    check(ON_THE_HOST[name], matrices(dtype, 2, 10, 14))


def test_a_solver_on_the_host_may_be_in_a_loop(cuda):
    def trip(i, a):
        return ON_THE_HOST["tridiagonal solve"](a) + a[::-1]

    check(lambda a: jax.lax.fori_loop(0, 3, trip, a), matrices("f4", 10, 14))


@pytest.mark.parametrize(("name", "library"), [("fft", "cufft"), ("cholesky", "cusolverDn"), ("svd", "cusolverDn")])
def test_a_call_that_a_library_refuses_runs_on_the_host(name, library, gpu):
    gpu.libraries[library].failure = "NOT_SUPPORTED (9)"
    with pytest.warns(RuntimeWarning, match=f"library refuses {name} of f32.*NOT_SUPPORTED.*runs on the host"):
        check(IN_LIBRARIES[name], matrices("c8", 1, 10, 14))
    gpu.libraries[library].failure = "INTERNAL_ERROR (7)"
    with pytest.raises(hlow.ExecutionError, match=f"{name} failed: INTERNAL_ERROR"):
        check(IN_LIBRARIES[name], matrices("c8", 1, 10, 14))


@pytest.mark.parametrize("lengths", [(1,), (2,), (8,), (9,), (2048,), (1, 4), (4, 6), (5, 7), (3, 4, 2)])
def test_an_inverse_real_transform_ignores_what_no_real_signal_has(lengths, cuda):
    spectrum = matrices("c8", 2, *lengths[:-1], lengths[-1] // 2 + 1)
    if len(lengths) == 1:
        spectrum.imag[0, 0] = np.nan
    check(lambda z: jax.lax.fft(z, "IRFFT", lengths), spectrum)


@pytest.mark.parametrize("uplo", "LU")
def test_a_batch_of_cholesky_factors_keeps_its_other_triangles(uplo, cuda):
    results = jax.ShapeDtypeStruct((3, 10, 10), "f4"), jax.ShapeDtypeStruct((3,), "i4")
    potrf = jax.ffi.ffi_call("lapack_spotrf_ffi", results, input_layouts=[(0, 2, 1)], output_layouts=[(0, 2, 1), None])
    check(lambda a: potrf(hermitian(a), uplo=np.uint8(ord(uplo))), matrices("f4", 3, 10, 14))


def test_a_matrix_that_is_not_positive_definite_gives_nans(cuda):
    a = np.stack([np.eye(12), -np.eye(12)]).astype("f4")
    for each in (a, a[1:]):
        factors = np.asarray(hlow.compile(hlow.lower(jnp.linalg.cholesky, each), "cuda")(each)[0])
        assert np.isnan(factors[-1].diagonal()).all() and (factors[:-1] == each[:-1]).all()


FFT = Case("x = c64[8] parameter(0); ROOT y = c64[8] fft(x), fft_type=FFT, fft_length={8}", set()).text
CHOLESKY = Case("x = f32[9,9] parameter(0); ROOT y = f32[9,9] cholesky(x), lower=true", set()).text


@pytest.mark.parametrize(
    ("text", "library", "title"),
    [(FFT, "cufft", "cuFFT"), (CHOLESKY, "cublas", "cuBLAS"), (CHOLESKY, "cusolver", "cuSOLVER")],
)
def test_a_library_that_is_old_or_missing_is_named(text, library, title, gpu):
    command = r'pip install --upgrade "nvmath-python\[cu13\]"'
    gpu.libraries[library].version = 10400
    with pytest.raises(hlow.DeviceError, match=f"<text>:.*{title} cannot be used .its version is 1.*: {command}"):
        hlow.compile(text, "cuda")
    del gpu.libraries[library]
    with pytest.raises(hlow.DeviceError, match=f"<text>:.*{title} cannot be used .No module .*: {command}"):
        hlow.compile(text, "cuda")


def test_equal_transforms_share_a_plan(gpu):
    x = np.arange(8, dtype=np.complex64)
    for text in (FFT, FFT.replace("ROOT y", "ROOT z")):
        np.testing.assert_allclose(hlow.compile(text, "cuda")(x)[0], np.fft.fft(x), rtol=1e-6)
    assert gpu.libraries["cufft"].calls.count("make_plan_many64") == 1
