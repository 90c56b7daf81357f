"""The calls that JAX makes to LAPACK, to cuSOLVER and to XLA's own expanders. They differ mostly in spelling."""

from __future__ import annotations

from hlow.decompositions import linalg
from hlow.decompositions.custom_calls.registry import CustomCall, Results, handles
from hlow.errors import ShapeError, UnsupportedError
from hlow.ir import Node, Op, build, library_calls, make
from hlow.ir.library_calls import transposed

_GPU = "(cu|hip)"


def _lapack(names: str) -> str:
    return f"lapack_[sdcz]({names})_ffi"


def _solver(names: str) -> str:
    return f"{_GPU}solver_({names})_ffi"


def _is_lower(call: CustomCall) -> bool:
    return call.config.letter("uplo", "LU") == "L" if call.target.startswith("lapack") else call.config.flag("lower")


def _matrix_sizes(a: Node) -> tuple[int, int]:
    columns, rows = transposed(a).dims[-2:]
    return rows, columns


def _all_but_last(x: Node) -> Node:
    return build.slice_along(x, -1, 0, max(x.dims[-1] - 1, 0))


# Triangular factors.


@handles(_lapack("potrf"), _solver("potrf"))
def _cholesky(call: CustomCall, a: Node) -> Results:
    return linalg.cholesky_with_info(a, lower=_is_lower(call))


@handles(_lapack("trsm"))
def _triangular_solve(call: CustomCall, a: Node, b: Node, alpha: Node | None = None) -> Results:
    solution = make(
        Op.TRIANGULAR_SOLVE,
        a,
        b if alpha is None else b * alpha,
        left_side=call.config.letter("side", "LR") == "L",
        lower=_is_lower(call),
        unit_diagonal=call.config.letter("diag", "UN") == "U",
        transpose_a={"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}[call.config.letter("trans_x", "NTC")],
    )
    return [solution]


@handles(_lapack("getrf"), _solver("getrf"))
def _lu(call: CustomCall, a: Node) -> Results:
    return library_calls.call("lu", a)


@handles("LuDecomposition")
def _lu_with_permutation(call: CustomCall, a: Node) -> Results:
    factors, pivots, _ = library_calls.call("lu", a)
    return [factors, pivots - 1, linalg.permutation_of(pivots - 1, a.dims[-2])]


@handles(_lapack("gtsv"))
def _tridiagonal_solve(call: CustomCall, below: Node, diagonal: Node, above: Node, b: Node) -> Results:
    return [None, None, None, *library_calls.call("tridiagonal_solve", below, diagonal, above, b)]


@handles(f"{_GPU}sparse_gtsv2_ffi")
def _tridiagonal_solve_without_info(call: CustomCall, below: Node, diagonal: Node, above: Node, b: Node) -> Results:
    x, info = library_calls.call("tridiagonal_solve", below, diagonal, above, b)
    return [linalg.where_items(info.eq(0), x, linalg.nan_like(x))]


# Householder reflections.


@handles(_lapack("geqrf"), _solver("geqrf"), "Qr")
def _qr(call: CustomCall, a: Node) -> Results:
    wide = build.convert(a, a.dtype.accumulator)
    return [build.convert(x, a.dtype) for x in library_calls.call("qr", wide)]


@handles(_lapack("geqp3"), f"{_GPU}hybrid_geqp3")
def _pivoted_qr(call: CustomCall, a: Node, pivots: Node) -> Results:
    call.config.ignore("magma")
    return library_calls.call("pivoted_qr", a, pivots)


@handles(_lapack("orgqr|ungqr"), _solver("orgqr"), "ProductOfElementaryHouseholderReflectors")
def _householder_product(call: CustomCall, a: Node, taus: Node) -> Results:
    rows, columns = _matrix_sizes(a)
    if not taus.dims or not rows >= columns >= taus.dims[-1]:
        raise ShapeError(f"{a.shape} cannot hold the reflections of {taus.shape}")
    if columns and not taus.dims[-1]:  # a factor of 0 reflects nothing
        taus = build.full(taus.shape.with_dims((*taus.dims[:-1], 1)), 0)
    (q,) = library_calls.call("householder_product", *[build.convert(x, x.dtype.accumulator) for x in (a, taus)])
    return [build.convert(q, a.dtype)]


@handles(_lapack("ormqr|unmqr"), _solver("ormqr"))
def _householder_multiply(call: CustomCall, a: Node, taus: Node, c: Node) -> Results:
    left, order = call.config.flag("left"), _matrix_sizes(a)[0]
    if not taus.dims or not taus.dims[-1] <= order == _matrix_sizes(c)[0 if left else 1]:
        raise ShapeError(f"the reflections of {a.shape} and {taus.shape} cannot multiply {c.shape}")
    a = build.slice_along(a, -1, 0, taus.dims[-1])
    return library_calls.call("householder_multiply", a, taus, c, left=left, adjoint=call.config.flag("transpose"))


@handles(_lapack("gehrd"))
def _hessenberg(call: CustomCall, a: Node) -> Results:
    low, high, n = call.config.integer("low"), call.config.integer("high"), _matrix_sizes(a)[0]
    if n and not 1 <= low <= high <= n:
        raise ShapeError(f"low and high must be in order, from 1 to {n}, not {low} and {high}")
    reduced, taus, info = library_calls.call("hessenberg", a, p=low, q=high)
    return [reduced, _all_but_last(taus), info]


@handles(_lapack("sytrd|hetrd"), _solver("sytrd"))
def _tridiagonalize(call: CustomCall, a: Node) -> Results:
    reduced, diagonal, beside, taus, info = library_calls.call("tridiagonalize", a, lower=_is_lower(call))
    return [reduced, diagonal, _all_but_last(beside), _all_but_last(taus), info]


# Eigenvalues and singular values.


def _eigh_of_triangle(a: Node, *, lower: bool, vectors: bool = True) -> list[Node]:
    _matrix_sizes(a)
    return linalg.on_finite(
        "eigh", build.select(linalg.triangle(a.dims, lower=lower), a, 0), lower=lower, vectors=vectors
    )


@handles(_lapack("syevd|heevd"), _solver("syevd"))
def _eigh(call: CustomCall, a: Node) -> Results:
    call.config.ignore("algorithm")
    vectors = call.config.letter("mode", "NV", default="V") == "V"
    return _eigh_of_triangle(a, lower=_is_lower(call), vectors=vectors)


@handles("Eigh")
def _eigh_without_info(call: CustomCall, a: Node) -> Results:
    """Sorted eigenvalues at full accuracy meet whatever order and tolerance are asked."""
    lower, *others = call.config.text().split(",")
    if lower not in ("0", "1") or len(others) > 3:
        raise ShapeError("backend_config must be `lower,sort,iterations,tolerance`")
    v, w, info = _eigh_of_triangle(build.convert(a, a.dtype.accumulator), lower=lower == "1")
    v, w = (linalg.where_items(info.eq(0), x, linalg.nan_like(x)) for x in (v, w))
    return [build.convert(v, a.dtype), build.convert(w, a.dtype.real)]


def _singular_values(a: Node, *, vectors: bool, full: bool, qr_iteration: bool = False) -> list[Node | None]:
    m, n = _matrix_sizes(a)
    k = min(m, n) if vectors else 1
    p, q = (m, n) if vectors and full else (k, k)
    s, u, vt, info = linalg.on_finite("svd", a, p=p, q=q, vectors=vectors, full=full, qr_iteration=qr_iteration)
    return [None, s, u, vt, info] if vectors else [None, s, None, None, info]


@handles(_lapack("gesdd|gesvd"))
def _svd(call: CustomCall, a: Node) -> Results:
    mode = call.config.letter("mode", "ASN")
    return _singular_values(a, vectors=mode != "N", full=mode == "A", qr_iteration="gesvd" in call.target)


@handles(_solver("gesvd|gesdd|gesvdj|gesvdp"))
def _gpu_svd(call: CustomCall, a: Node) -> Results:
    scratch, s, u, vt, info = _singular_values(
        a, vectors=call.config.flag("compute_uv"), full=call.config.flag("full_matrices")
    )
    if vt is not None and call.target.endswith(("gesvdj_ffi", "gesvdp_ffi")):
        vt = linalg.conjugate(transposed(vt))
    return [scratch, s, vt, u, info] if call.config.flag("transposed", False) else [scratch, s, u, vt, info]


@handles(_lapack("geev"), f"{_GPU}hybrid_eig_(real|comp)")
def _eig(call: CustomCall, a: Node) -> Results:
    call.config.ignore("magma")
    if call.target.startswith("lapack"):
        sides = {side: call.config.letter(f"compute_{side}", "NV") == "V" for side in ("left", "right")}
    else:
        sides = {side: call.config.flag(side) for side in ("left", "right")}
    if a.dtype.is_complex:
        return linalg.on_finite("complex_eig", a, **sides)
    real, imaginary, *vectors, info = linalg.on_finite("real_eig", a, **sides)
    return [real, imaginary, *[linalg.unpack_conjugate_pairs(imaginary, x) for x in vectors], info]


@handles(_solver("geev"))
def _packed_eig(call: CustomCall, a: Node) -> Results:
    name = "complex_eig" if a.dtype.is_complex else "real_eig"
    *values, left, right, info = linalg.on_finite(
        name, a, left=call.config.flag("left"), right=call.config.flag("right")
    )
    return [None, values[0] if a.dtype.is_complex else make(Op.COMPLEX, *values), left, right, info]


@handles(_lapack("gees"))
def _schur(call: CustomCall, a: Node) -> Results:
    if call.config.letter("sort", "NS") == "S":
        raise UnsupportedError("the eigenvalues of a Schur form cannot be sorted")
    name = "complex_schur" if a.dtype.is_complex else "real_schur"
    *results, info = linalg.on_finite(name, a, vectors=call.config.letter("mode", "NV") == "V")
    return [*results, build.full(info.shape, 0), info]
