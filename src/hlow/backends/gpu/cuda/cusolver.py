"""Factorisations and triangular solves, by cuSOLVER and cuBLAS."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hlow.backends.gpu.cuda import api
from hlow.backends.gpu.runtime.driver import Driver
from hlow.backends.gpu.tuning import BATCHED_SOLVER_SIZE
from hlow.indexing.rounding import round_up
from hlow.ir import Shape
from hlow.ir.dtypes import C64, C128, F32, F64, S32
from hlow.ir.library_calls import LibraryCall

_PREFIXES = {F32: "s", F64: "d", C64: "c", C128: "z"}


class Factorisation:
    """One `LibraryCall`. The method of its name takes the addresses of one item of the batch."""

    def __init__(self, driver: Driver, handle_of: Callable[[str], int], call: LibraryCall) -> None:
        self.driver, self.call = driver, call
        self.has = call.options.__contains__
        self.blas_handle = handle_of("cublas")
        self.solver_handle = 0 if call.name == "triangular_solve" else handle_of("cusolverDn")
        self.blas, self.solver = api.library("cublas"), api.library("cusolverDn")
        self.blas.set_stream(self.blas_handle, driver.stream)
        if self.solver_handle:
            self.solver.set_stream(self.solver_handle, driver.stream)
        self.m, self.n, self.k, self.p, self.q = call.sizes.values()
        self.prefix, is_complex = _PREFIXES[call.dtype], call.dtype.is_complex
        self.orthogonal, self.symmetric = ("un", "he") if is_complex else ("or", "sy")
        self.side = self.blas.SideMode["LEFT" if self.has("left") else "RIGHT"]
        self.triangle = self.blas.FillMode["LOWER" if self.has("lower") else "UPPER"]
        self.adjoint = self.blas.Operation["C" if is_complex else "T"]
        plain = self.blas.Operation["T" if self.has("transpose") else "N"]
        self.operation = self.adjoint if self.has("adjoint") else plain
        self.one, self.zero = (np.array(x, call.dtype.numpy) for x in (1, 0))
        self.shapes = {"info": Shape(S32)} | call.operands | call.results  # cuSOLVER always wants an `info`
        is_batchable = call.name in ("cholesky", "triangular_solve") or (call.name == "lu" and self.m == self.n)
        self.is_batched = is_batchable and call.batch > 1 and max(self.m, self.n) <= BATCHED_SOLVER_SIZE
        self._unused = 0  # where the rest of the workspace starts
        self._is_measuring = False

    def measure(self) -> int:
        """The bytes of workspace, found by a dry run on one item."""
        self._is_measuring, self._unused = True, 0
        self._each(self._arrays(dict.fromkeys(self.call.operands, 0), dict.fromkeys(self.call.results, 0)), 1)
        self._is_measuring = False
        return self._unused

    def __call__(self, addresses: Sequence[int]) -> None:
        call, self._unused = self.call, addresses[-1]
        given = dict(zip(call.operands, addresses))
        arrays = self._arrays(given, dict(zip(call.results, addresses[len(given) :])))
        for name, address in arrays.items():
            if name not in given:
                self.driver.zero(address, call.batch * self.shapes[name].nbytes)  # some options leave it unwritten
            elif address != given[name]:
                self.driver.copy(address, given[name], call.batch * self.shapes[name].nbytes)
        self._each(arrays, call.batch)

    def _arrays(self, given: dict[str, int], results: dict[str, int]) -> dict[str, int]:
        """Where the library finds each array. cuSOLVER may overwrite any operand, so it gets copies."""
        known = results if self.solver_handle else given | results
        batch = self.call.batch
        return known | {x: self._take(batch * shape.nbytes) for x, shape in self.shapes.items() if x not in known}

    def _each(self, arrays: dict[str, int], count: int) -> None:
        start, method = self._unused, getattr(self, self.call.name)
        for i in range(1 if self.is_batched else count):
            self._unused = start
            method(**{name: address + i * self.shapes[name].nbytes for name, address in arrays.items()})

    def _take(self, nbytes: int) -> int:
        address, self._unused = self._unused, self._unused + round_up(nbytes, api.WORKSPACE_ALIGNMENT)
        return address

    def _queue(self, function: Callable[..., None], *arguments: Any) -> None:
        if not self._is_measuring:
            function(*arguments)

    def _table(self, first: int, name: str) -> int:
        """The address of the addresses of a batch's matrices."""
        addresses = first + self.shapes[name].nbytes * np.arange(self.call.batch, dtype=np.uint64)
        self._queue(self.driver.upload, table := self._take(addresses.nbytes), addresses)
        return table

    def _blas(self, name: str, *arguments: int) -> None:
        self._queue(getattr(self.blas, self.prefix + name), self.blas_handle, *arguments)

    def _solver(self, name: str, *arguments: int) -> None:
        self._queue(getattr(self.solver, self.prefix + name), self.solver_handle, *arguments)

    def _workspace(self, name: str, *arguments: int) -> tuple[int, int]:
        """Its address, and its length in elements."""
        length = getattr(self.solver, f"{self.prefix}{name}_buffer_size")(self.solver_handle, *arguments)
        if length < 0:
            raise OverflowError("INVALID_SIZE: its workspace has too many elements to count in 32 bits")
        return self._take(length * self.call.dtype.itemsize), length

    def _solve(self, name: str, *arguments: int, info: int) -> None:
        self._solver(name, *arguments, *self._workspace(name, *arguments), info)

    def cholesky(self, a: int, info: int) -> None:
        lower, n = self.blas.FillMode.LOWER, self.n
        if self.is_batched:
            self._solver("potrf_batched", lower, n, self._table(a, "a"), n, info, self.call.batch)
        else:
            self._solve("potrf", lower, n, a, n, info=info)

    def lu(self, a: int, pivots: int, info: int) -> None:
        m, n = self.m, self.n
        if self.is_batched:
            self._blas("getrf_batched", n, self._table(a, "a"), n, pivots, info, self.call.batch)
        else:
            self._solver("getrf", m, n, a, m, self._workspace("getrf", m, n, a, m)[0], pivots, info)

    def qr(self, a: int, taus: int, info: int) -> None:
        matrix = self.m, self.n, a, self.m
        self._solver("geqrf", *matrix, taus, *self._workspace("geqrf", *matrix), info)

    def householder_product(self, a: int, taus: int, info: int) -> None:
        self._solve(f"{self.orthogonal}gqr", self.m, self.n, self.k, a, self.m, taus, info=info)

    def householder_multiply(self, a: int, taus: int, c: int, info: int) -> None:
        sizes = self.m, self.n, self.k
        self._solve(f"{self.orthogonal}mqr", self.side, self.operation, *sizes, a, self.p, taus, c, self.m, info=info)

    def eigh(self, a: int, w: int, info: int) -> None:
        self._solve(f"{self.symmetric}evd", int(self.has("vectors")), self.triangle, self.n, a, self.n, w, info=info)

    def tridiagonalize(self, a: int, d: int, e: int, taus: int, info: int) -> None:
        self._solve(f"{self.symmetric}trd", self.triangle, self.n, a, self.n, d, e, taus, info=info)

    @cached_property
    def _jacobi(self) -> int:
        settings = self.solver.create_gesvdj_info()
        weakref.finalize(self, self.solver.destroy_gesvdj_info, settings).atexit = False
        return int(settings)

    def svd(self, a: int, s: int, u: int, vt: int, info: int) -> None:
        """By Jacobi's method, which alone takes wide matrices. It gives V, and wants room for U and V regardless."""
        m, n, itemsize, vectors = self.m, self.n, self.call.dtype.itemsize, self.has("vectors")
        u = u if vectors else self._take(m * self.k * itemsize)
        v = self._take(n * max(self.k, self.q) * itemsize)
        arguments = int(vectors), int(not (vectors and self.has("full"))), m, n, a, m, s, u, m, v, n
        self._solver("gesvdj", *arguments, *self._workspace("gesvdj", *arguments, self._jacobi), info, self._jacobi)
        if vectors:
            terms = self.one.ctypes.data, v, n, self.zero.ctypes.data, vt, self.q
            self._blas("geam", self.adjoint, self.blas.Operation.N, self.q, n, *terms, vt, self.q)

    def triangular_solve(self, a: int, b: int, info: int) -> None:
        diagonal = self.blas.DiagType["UNIT" if self.has("unit") else "NON_UNIT"]
        problem = self.side, self.triangle, self.operation, diagonal, self.m, self.n, self.one.ctypes.data
        if self.is_batched:
            matrices = self._table(a, "a"), self.k, self._table(b, "b"), self.m
            self._blas("trsm_batched", *problem, *matrices, self.call.batch)
        else:
            self._blas("trsm", *problem, a, self.k, b, self.m)
