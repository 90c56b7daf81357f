"""Stand-ins for cuBLAS, cuFFT and cuSOLVER, as nvmath-python binds them. NumPy and LAPACK do the arithmetic."""

import functools
from types import SimpleNamespace

import numpy as np
from nvmath.bindings import cublas, cufft
from scipy.linalg import get_blas_funcs, get_lapack_funcs
from support.mock_cuda import accepted_by, view

WORKSPACE = 40  # what every call asks for, in bytes or in elements


def use_workspace(driver, address, nbytes):
    """Spoils it, so that one that overlaps a live array shows."""
    assert address % 256 == 0
    view(driver.check(address, nbytes), np.uint8, nbytes).fill(0xAB)


class LibraryError(Exception):
    """As nvmath-python's do, it names the status."""


class Library:
    """One of nvmath-python's modules. Arguments are read by the names that the real binding gives them."""

    def __init__(self, module, driver):
        self.module, self.driver, self.version, self.calls, self.objects = module, driver, 130000, [], {}
        self.failure = None  # the status that it answers with

    def __getattr__(self, name):
        found = getattr(self.module, name)
        return found if isinstance(found, type) or name.endswith("dtype") else functools.partial(self._call, name)

    def _call(self, name, *arguments):
        function = getattr(self.module, name)
        accepted_by(function, arguments)
        assert self.driver.contexts or "destroy" in name, f"{name} needs a current context"
        names = [x.split()[-1] for x in function.__doc__.partition("(")[2].partition(")")[0].split(",") if x]
        given = SimpleNamespace(**dict(zip(names, arguments, strict=True)))
        self.calls.append(name)
        if "create" in name:
            self.objects[handle := next(self.driver.handles)] = given
            return handle
        if "destroy" in name:
            del self.objects[arguments[0]]
            return None
        if name in ("get_version", "get_property"):
            return self.version if name == "get_version" else self.version // 10000
        if self.failure and not name.startswith("set_") and not name.endswith("set_attribute"):
            raise LibraryError(self.failure)
        return self.answer(name, given, self.objects[arguments[0]])

    def answer(self, name, given, owner):
        """`owner` is the handle or the plan that the call is made on."""
        if name.startswith(("set_", "make_plan")):
            vars(owner).update(vars(given))
        elif name.startswith("exec"):
            plan = SimpleNamespace(**vars(owner))
            self.driver.enqueue(plan.stream, "kernel", lambda: self._transform(name[-3:], plan, given))
        elif not name.endswith("buffer_size"):
            dtype = np.dtype({"s": "f4", "d": "f8", "c": "c8", "z": "c16"}[name[0]])
            vars(given).update(
                {x: view(getattr(given, x), dtype).copy() for x in ("alpha", "beta") if hasattr(given, x)}
            )
            self.driver.enqueue(owner.stream_id, "solver", lambda: self._solve_each(name[1:], dtype, given))
        return WORKSPACE

    def _solve_each(self, name, dtype, x):
        if work := getattr(x, "work", 0) or getattr(x, "workspace", 0):
            use_workspace(self.driver, work, WORKSPACE * dtype.itemsize)
        if not name.endswith("_batched"):
            return _solve(name, dtype, x)
        count, given = getattr(x, "batch_size", 0) or x.batch_count, vars(x)
        for i in range(count):
            item = {key[0]: int(view(given[key], np.uint64, count)[i]) for key in given.keys() & {"a", "aarray", "b"}}
            item["info"] = given.get("info_array", given.get("info", 0)) + 4 * i
            item["dev_ipiv"] = given.get("p", 0) + 4 * i * x.n
            _solve(name.removesuffix("_batched"), dtype, SimpleNamespace(**given | item))
            if name == "potrf_batched":  # whose workspace is the other triangle
                view(item["a"], dtype, x.n, x.n).T[np.triu_indices(x.n, 1)] = np.nan

    def _transform(self, kind, plan, call):
        assert cufft.Type(plan.type).name.lower() == kind and not plan.auto_allocate
        use_workspace(self.driver, plan.work_area, WORKSPACE)
        given, made = ({"r": "f4", "d": "f8", "c": "c8", "z": "c16"}[letter] for letter in kind[::2])
        x, axes = view(call.idata, given, plan.batch, *plan.inembed), range(1, plan.rank + 1)
        assert x[0].size == plan.idist
        is_inverse = made[0] == "f" or getattr(call, "direction", -1) == 1
        function = getattr(np.fft, "i" * is_inverse + "r" * (given != made) + "fftn")
        y = view(call.odata, made, plan.batch, *plan.onembed)
        y[...] = function(x, plan.n, axes, "forward" if is_inverse else None)
        if made[0] == "f":
            if np.abs(np.fft.rfftn(y, plan.n, axes, "forward") - x).max() > 1e-4 * np.abs(x).max():
                y.fill(np.nan)  # it is not the spectrum of real numbers, so the result is undefined
            x.fill(np.nan)  # as cuFFT may


def _solve(name, dtype, x):
    def matrix(address, leading, rows, columns):
        return view(address, dtype, columns, leading).T[:rows]

    def lapack(routine, *arguments, **options):
        return get_lapack_funcs(routine, dtype=dtype)(*arguments, **options)

    def applied(operation, a):
        return [a, a.T, a.conj().T][operation]

    real_type, m, n = np.finfo(dtype).dtype, getattr(x, "m", x.n), x.n
    is_lower = getattr(x, "uplo", None) == cublas.FillMode.LOWER
    side = m if getattr(x, "side", 0) == cublas.SideMode.LEFT else n
    if name == "geam":
        assert x.beta == 0
        matrix(x.c, x.ldc, m, n)[...] = x.alpha * applied(x.transa, matrix(x.a, x.lda, n, m))
    elif name == "trsm":
        a, b = matrix(x.a, x.lda, side, side), matrix(x.b, x.ldb, m, n)
        b[...] = get_blas_funcs("trsm", dtype=dtype)(x.alpha, a, b, x.side, is_lower, x.trans, x.diag)
    elif name.endswith("mqr"):
        a, c = matrix(x.a, x.lda, side, x.k), matrix(x.c, x.ldc, m, n)
        c[...] = lapack(name, "LR"[x.side], "NTC"[x.trans], a, view(x.tau, dtype, x.k), c, 1000)[0]
    else:
        a, k = matrix(x.a, x.lda, m, n), min(m, n)
        info = view(getattr(x, "info", 0) or x.dev_info, np.int32)
        if name == "potrf":
            a[...], info[...] = lapack(name, a, lower=is_lower, clean=False)
        elif name == "getrf":
            a[...], pivots, info[...] = lapack(name, a)
            view(x.dev_ipiv, np.int32, k)[...] = pivots + 1
        elif name == "geqrf":
            a[...], view(x.tau, dtype, k)[...], _, info[...] = lapack(name, a)
        elif name.endswith("gqr"):
            a[...], _, info[...] = lapack(name, a, view(x.tau, dtype, x.k))
        elif name.endswith("evd"):
            view(x.w, real_type, n)[...], a[...], info[...] = lapack(name, a, compute_v=x.jobz, lower=is_lower)
        elif name.endswith("trd"):
            d, e, tau = view(x.d, real_type, n), view(x.e, real_type, n - 1), view(x.tau, dtype, n - 1)
            a[...], d[...], e[...], tau[...], info[...] = lapack(name, a, lower=is_lower)
        else:
            u, view(x.s, real_type, k)[...], vt = np.linalg.svd(a, full_matrices=not x.econ)
            matrix(x.u, x.ldu, *u.shape)[...], matrix(x.v, x.ldv, *vt.T.shape)[...] = u, vt.conj().T
