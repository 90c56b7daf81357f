"""Batches of QR, eigh and SVD across lanes: LAPACK's results on ordinary matrices, and its accuracy on hard ones."""

import functools

import numpy as np
import pytest
from support.fences import Fenced
from support.guarded import run_both_ways
from support.lowering import traced
from support.matrices import assert_close, normal

import hlow
from hlow.backends.cpu.passes.unused_vectors import drop_unused_vectors
from hlow.decompositions import linalg
from hlow.ir import Module, build, library_calls


def eigh(a, lower=True):
    return linalg.on_finite("eigh", build.select(linalg.triangle(a.dims, lower=lower), a, 0), lower=lower, vectors=True)


def svd(a, full=False):
    m, n = a.dims[-2:]
    p, q = (m, n) if full else (min(m, n),) * 2
    return linalg.on_finite("svd", a, p=p, q=q, vectors=True, full=full)


def qr(a):
    reflections, taus = library_calls.call("qr", a)
    square = build.slice_along(reflections, -1, 0, taus.dims[-1])
    return [reflections, taus, *library_calls.call("householder_product", square, taus)]


def compiled(function, a, **options):
    return hlow.compile(Module("main", traced(lambda x: build.tuple_of(function(x)), a)), **options)


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def hard_matrices(dtype, m, n, seed=0):
    """Graded, rank-deficient, with repeated values, sparse, and at both ends of the type's range."""
    a, info, k = normal(dtype, 4, m, n, seed=seed), np.finfo(dtype), min(m, n)
    u, _, vt = np.linalg.svd(a[0], full_matrices=False)
    rows, columns = (np.logspace(0, np.log10(info.eps) * 2, size) for size in (m, n))
    spectra = np.ones(k), np.arange(k) % 2, 1 + np.arange(k) * info.eps, np.logspace(0, np.log10(info.eps), k)
    bands = np.eye(m, n) * abs(np.arange(n) - n // 2) + np.eye(m, n, 1)
    return np.array(
        [
            *[u * values @ vt for values in spectra],
            *[u * values @ adjoint(u) @ np.eye(m, n) for values in spectra],
            *[a[1] * rows[:, None] * columns, a[1] * rows[::-1, None] * columns[::-1], a[1] * columns[::-1] ** 2],
            *[np.zeros((m, n)), np.ones((m, n)), np.eye(m, n), np.eye(m, n)[::-1], np.eye(m, n, 1), bands],
            *[a[2] * (abs(a[3]) > 1), np.outer(a[2, :, 0], a[2, 0]), np.where(abs(a[3]) > 1, a[2], info.tiny)],
            *[a[3] * (info.max / (16 * (m + n))), a[3] * (info.tiny / info.eps)],
        ]
    ).astype(dtype)


def assert_factors(a, left, middle, right):
    """They multiply to `a`, to within a few roundings for each row, and the outer ones are orthonormal."""
    bound = (4 * max(a.shape[1:]) + 100) * np.finfo(a.dtype).eps  # 100 is what bdsqr may neglect
    size = np.maximum(abs(a).max((1, 2), keepdims=True), np.finfo(a.dtype).tiny).astype(float)
    assert (abs(left @ (middle / size) @ right - a / size) < bound).all()
    for q in left, adjoint(right):
        assert (abs(adjoint(q) @ q - np.eye(q.shape[-1])) < bound).all()


def diagonal(values):
    return values[..., None] * np.eye(values.shape[-1])


@pytest.mark.parametrize(
    ("function", "dtype", "m", "n"),
    [
        (eigh, np.float64, 1, 1),
        (eigh, np.float64, 8, 8),
        (functools.partial(eigh, lower=False), np.complex128, 5, 5),
        (svd, np.float64, 1, 1),
        (svd, np.complex128, 4, 5),
        (functools.partial(svd, full=True), np.float64, 8, 3),
        (functools.partial(svd, full=True), np.complex128, 2, 7),
        (qr, np.complex128, 3, 5),
    ],
)
def test_even_the_signs_are_lapacks(function, dtype, m, n):
    a = normal(dtype, 11, m, n)
    assert_close(*[compiled(function, a, device=device)(a) for device in ("cpu", "interpreter")], ulps=1000)


@pytest.mark.parametrize(("dtype", "n"), [(np.float32, 3), (np.float64, 21), (np.complex128, 8)])
def test_hard_eigenproblems(dtype, n):
    a = hard_matrices(dtype, n, n)
    a = a + adjoint(a)
    v, w, info = compiled(eigh, a)(a)
    assert not info.any()
    assert (np.diff(w) >= 0).all()
    assert_factors(a, v, diagonal(w), adjoint(v))


@pytest.mark.parametrize(("dtype", "m", "n"), [(np.float32, 3, 3), (np.float64, 13, 16), (np.complex128, 12, 5)])
def test_hard_singular_values_and_qr(dtype, m, n):
    a = hard_matrices(dtype, m, n)
    s, u, vt, info, r, _, q = compiled(lambda x: svd(x) + qr(x), a)(a)
    assert not info.any()
    assert (np.diff(s, append=0) <= 0).all()
    assert_factors(a, u, diagonal(s), vt)
    assert_factors(a, q, np.triu(r)[:, : min(m, n)], np.eye(n))


def test_sizes_so_far_apart_that_a_shift_underflows():
    sizes = 10 ** np.random.default_rng(0).uniform(-300, 150, (400, 16, 16))
    a = np.triu(np.tril(sizes * normal(np.float64, 400, 16, 16), 1))
    a = a + adjoint(a)
    v, w, info = compiled(eigh, a)(a)
    assert not info.any()
    assert_factors(a, v, diagonal(w), adjoint(v))


def test_a_graded_bidiagonal_matrix_keeps_its_small_singular_values():
    a = np.triu(np.tril(normal(np.float64, 8, 6, 6), 1)) * np.logspace(0, -100, 6)
    a[4:] = a[4:, ::-1, ::-1].swapaxes(1, 2)
    (s,) = compiled(lambda x: svd(x)[:1], a)(a)
    np.testing.assert_allclose(s, np.linalg.svd(a, compute_uv=False), rtol=1e-13)


@pytest.mark.parametrize("function", [eigh, svd, qr])
def test_an_item_owes_nothing_to_the_others(function):
    a = hard_matrices(np.float64, 6, 6)
    a[1, 3, 2], a[5, 0, 0] = np.nan, np.inf
    order = np.random.default_rng(0).permutation(len(a))
    results = compiled(function, a, threads=1)(a)
    shuffled = run_both_ways(Fenced(traced(lambda x: build.tuple_of(function(x)), a), threads=3), [a[order]])
    assert np.isnan(results[0][1]).any()
    for x, y in zip(results, shuffled, strict=True):
        np.testing.assert_array_equal(x[order], y)
        assert (np.signbit(x[order]) == np.signbit(y))[y == 0].all()


@pytest.mark.parametrize(("function", "values"), [(eigh, 1), (svd, 0)])
def test_values_alone(function, values):
    a = normal(np.float64, 9, 4, 4)
    entry = drop_unused_vectors(traced(lambda x: function(x)[values], a))
    assert not any("vectors" in node.attrs.get("options", ()) for node in entry.nodes)
    program = compiled(lambda x: [function(x)[values]], a)
    assert_close(program(a), [compiled(function, a, device="interpreter")(a)[values]])


@pytest.mark.parametrize(("name", "dtype"), [("real_eig", np.float32), ("complex_eig", np.complex64)])
def test_eigenvalues_keep_their_order_when_no_vector_is_read(name, dtype):
    def eig(a):
        return linalg.on_finite(name, a, left=False, right=True)

    a = normal(dtype, 200, 200)
    assert_close(compiled(lambda x: eig(x)[:1], a)(a), compiled(eig, a)(a)[:1])
