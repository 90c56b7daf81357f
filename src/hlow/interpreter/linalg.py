"""Cholesky, triangular solve and library calls, with SciPy's LAPACK."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from hlow.interpreter.casts import narrowed, widened
from hlow.interpreter.values import Value
from hlow.ir import Node, Op, Shape
from hlow.ir.library_calls import SHORT_FFT, SIGNATURES, LibraryCall
from hlow.ir.trees import Array

_WORK_PER_ROW = 64  # lets LAPACK work in blocks


def evaluate_linalg(node: Node, operands: Sequence[Array]) -> Value:
    """The value of a CHOLESKY, a TRIANGULAR_SOLVE or a LIBRARY_CALL."""
    if node.op is Op.LIBRARY_CALL:
        if (name := node.attrs["name"]) in SIGNATURES:
            return _library_call(LibraryCall.of(node), operands)
        results = _short_fft(node, *operands) if name == SHORT_FFT else _fft(node, *operands)
        return tuple(x.astype(shape.dtype.numpy).reshape(shape.dims) for x, shape in zip(results, node.type.leaves()))
    function: Callable[..., Array] = _cholesky if node.op is Op.CHOLESKY else _triangular_solve
    wide = [widened(x) for x in operands]
    result = np.empty_like(wide[-1])
    for at in np.ndindex(result.shape[:-2]) if result.size else ():
        result[at] = function(*[x[at] for x in wide], **node.attrs)
    return narrowed(result, node.dtype)


def _lapack(name: str, *arrays: Array, **keywords: Any) -> Any:
    return get_lapack_funcs(name, arrays[:1])(*arrays, **keywords)


def _cholesky(a: Array, *, lower: bool) -> Array:
    factor, info = _lapack("potrf", a, lower=lower)
    failed = info or np.isnan(factor.diagonal()).any()
    return np.full_like(a, complex(np.nan, np.nan) if np.iscomplexobj(a) else np.nan) if failed else factor


def _triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> Any:
    transpose = ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT").index(transpose_a)
    return get_blas_funcs("trsm", [a])(1, a, b, side=not left_side, lower=lower, trans_a=transpose, diag=unit_diagonal)


def _from_pairs(x: Array) -> Array:
    return np.ascontiguousarray(x).view(f"c{2 * x.itemsize}")[..., 0]


def _as_pairs(x: Array) -> Array:
    return np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else x


def _fft(node: Node, x: Array) -> list[Array]:
    kind, sizes = node.attrs["fft_type"], node.attrs["fft_length"]
    x = widened(x if kind == "RFFT" else _from_pairs(x))
    unscaled = "forward" if kind.startswith("I") else "backward"
    return [_as_pairs(getattr(np.fft, f"{kind.lower()}n")(x, sizes, range(1, x.ndim), unscaled))]


def _short_fft(node: Node, *operands: Array) -> list[Array]:
    kind, sizes = node.attrs["fft_type"], node.attrs["fft_length"]
    results = list(node.type.leaves())
    x = np.stack(operands[:-1], -1)
    x = x if kind == "RFFT" or np.iscomplexobj(x) else _from_pairs(x.reshape(-1, 2))
    x = widened(x).reshape(node.attrs["batch"], *sizes[:-1], -1, node.attrs["stride"])
    y = getattr(np.fft, f"{kind.lower()}n")(x, sizes, range(1, x.ndim - 1))
    return [y.real, y.imag] if len(results) == 2 else [y if results[0].dtype.is_complex else _as_pairs(y)]


def _library_call(call: LibraryCall, operands: Sequence[Array]) -> tuple[Array, ...]:
    def by_rows(x: Array, item: Shape) -> Array:
        return (_from_pairs(x) if item.dtype.is_complex else x).transpose(0, *range(item.rank, 0, -1))

    inputs = [by_rows(x, item) for x, item in zip(operands, call.operands.values())]
    outputs = [np.zeros((call.batch, *item.dims[::-1]), item.dtype.numpy) for item in call.results.values()]
    solver = getattr(_LapackSolvers(call), call.name)
    for i in range(call.batch):
        for output, result in zip(outputs, solver(*[x[i] for x in inputs])):
            if result is not None:
                output[i] = np.transpose(result)
    return tuple(map(_as_pairs, outputs))


class _LapackSolvers:
    """Each library call on one item of its batch. A result of None is left zero, and any extra ones are dropped."""

    def __init__(self, call: LibraryCall) -> None:
        self.has = call.options.__contains__
        self.sizes = call.sizes
        self.is_complex = call.dtype.is_complex
        self.work = _WORK_PER_ROW * (max(call.sizes.values()) + _WORK_PER_ROW + 1)

    def cholesky(self, a: Array) -> Any:
        return _lapack("potrf", a, lower=True, clean=False)

    def triangular_solve(self, a: Array, b: Array) -> Any:
        how = "ADJOINT" if self.has("adjoint") else "TRANSPOSE" if self.has("transpose") else "NO_TRANSPOSE"
        left, lower, unit = map(self.has, ("left", "lower", "unit"))
        return [_triangular_solve(a, b, left_side=left, lower=lower, unit_diagonal=unit, transpose_a=how)]

    def lu(self, a: Array) -> Any:
        factors, pivots, info = _lapack("getrf", a)
        return factors, pivots + 1, info

    def qr(self, a: Array) -> Any:
        return _lapack("geqrf", a, lwork=self.work)

    def pivoted_qr(self, a: Array, pivots: Array) -> Any:
        """Columns that `pivots` marks go first, as they come. SciPy cannot say so, so they are factored apart."""
        order, fixed = np.arange(len(pivots)), np.flatnonzero(pivots).tolist()
        if not fixed:
            return _lapack("geqp3", a, lwork=self.work)
        for place, column in enumerate(fixed):
            order[[place, column]] = order[[column, place]]
        a, count = a[:, order], min(len(fixed), len(a))
        a[:, :count], taus, *_ = self.qr(a[:, :count])
        if count < len(order):
            a[:, count:] = self._reflected(a[:, :count], taus, a[:, count:], left=True, adjoint=True)
        if count < min(a.shape):
            a[count:, count:], rest, more, *_ = _lapack("geqp3", a[count:, count:], lwork=self.work)
            a[:count, count:], order[count:] = a[:count, count + rest - 1], order[count + rest - 1]
            taus = np.concatenate([taus, more])
        return a, order + 1, taus

    def householder_product(self, a: Array, taus: Array) -> Any:
        return _lapack("orgqr", a, taus, lwork=self.work)

    def householder_multiply(self, a: Array, taus: Array, c: Array) -> Any:
        return [self._reflected(a, taus, c, left=self.has("left"), adjoint=self.has("adjoint"))]

    def _reflected(self, a: Array, taus: Array, c: Array, *, left: bool, adjoint: bool) -> Any:
        transposing = "C" if self.is_complex else "T"
        how = transposing if adjoint else "N"
        return get_lapack_funcs("ormqr", [a])("L" if left else "R", how, a, taus, c, self.work)[0]

    def eigh(self, a: Array) -> Any:
        name = "heevd" if self.is_complex else "syevd"
        w, v, info = _lapack(name, a, compute_v=self.has("vectors"), lower=self.has("lower"))
        return v, w, info

    def svd(self, a: Array) -> Any:
        name = "gesvd" if self.has("qr_iteration") else "gesdd"
        options = {"compute_uv": self.has("vectors"), "full_matrices": self.has("full")}
        work = get_lapack_funcs(f"{name}_lwork", [a])(*a.shape, **options)[0]
        u, s, vt, info = _lapack(name, a, lwork=int(work.real * 1.01), **options)
        return (s, u, vt, info) if self.has("vectors") else (s, None, None, info)

    def real_eig(self, a: Array) -> Any:
        left, right = self.has("left"), self.has("right")
        *values, vl, vr, info = _lapack("geev", a, compute_vl=left, compute_vr=right, lwork=2 * self.work)
        return *values, vl if left else None, vr if right else None, info

    def real_schur(self, a: Array) -> Any:
        vectors = self.has("vectors")
        form, _, *values, vs, _, info = get_lapack_funcs("gees", [a])(lambda *_: 0, a, vectors, lwork=self.work)
        return form, vs if vectors else None, *values, info

    complex_eig, complex_schur = real_eig, real_schur

    def hessenberg(self, a: Array) -> Any:
        if len(a) == 1:
            return [a]
        reduced, taus, info = _lapack("gehrd", a, lo=self.sizes["p"] - 1, hi=self.sizes["q"] - 1, lwork=self.work)
        return reduced, np.pad(taus, (0, 1)), info

    def tridiagonalize(self, a: Array) -> Any:
        if len(a) == 1:
            return a.real, a[0].real
        name = "hetrd" if self.is_complex else "sytrd"
        reduced, diagonal, beside, taus, info = _lapack(name, a, lower=self.has("lower"), lwork=self.work)
        return reduced, diagonal, np.pad(beside, (0, 1)), np.pad(taus, (0, 1)), info

    def tridiagonal_solve(self, below: Array, diagonal: Array, above: Array, b: Array) -> Any:
        if len(diagonal) == 1:
            return b / diagonal, diagonal[0] == 0
        return _lapack("gtsv", below[1:], diagonal, above[:-1], b)[-2:]
