"""Calls to SciPy's LAPACK and BLAS, which take every argument by address and overwrite their operands."""

from __future__ import annotations

import math
import struct
from functools import partial
from typing import NamedTuple

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.library_calls import lanes
from hlow.backends.cpu.emitters.strategy import Frame, Phase, Strategy
from hlow.backends.cpu.runtime.abi import BlasUse
from hlow.buffers.alignment import aligned
from hlow.errors import UnsupportedError
from hlow.ir import Node, Shape
from hlow.ir.dtypes import C64, C128, F32, F64, S32
from hlow.ir.library_calls import LibraryCall
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer

_PREFIXES = {F32: "s", F64: "d", C64: "c", C128: "z"}
_BLOCK = 64  # no less than LAPACK's block sizes


class _Routine(NamedTuple):
    """An argument is the name of one of the call's arrays, a workspace, a whole number, or constant bytes."""

    function: str
    arguments: list[str | Shape | int | bytes]


def _letter(call: LibraryCall, option: str, letters: bytes) -> bytes:
    return letters[:1] if option in call.options else letters[1:]


def _work(call: LibraryCall, least: int = 0) -> list[Shape | int]:
    """A workspace and its size: LAPACK's documented least, plus room to work in blocks."""
    size = least + 2 * _BLOCK * (call.sizes["m"] + call.sizes["n"] + _BLOCK)
    return [Shape(call.dtype, [size]), size]


def _real_work(call: LibraryCall, size: int) -> list[Shape]:
    return [Shape(call.dtype.real, [size])] if call.dtype.is_complex else []


def _solver_routine(call: LibraryCall) -> _Routine | None:
    m, n, k, p, _ = call.sizes.values()
    dtype, is_complex, has = call.dtype, call.dtype.is_complex, call.options.__contains__
    letter, work, real_work = partial(_letter, call), partial(_work, call), partial(_real_work, call)
    uplo, side = letter("lower", b"LU"), letter("left", b"LR")
    orthogonal = "un" if is_complex else "or"
    trans = b"T" if has("adjoint") or has("transpose") else b"N"
    if has("adjoint") and is_complex:
        trans = b"C"
    match call.name:
        case "cholesky":
            return _Routine("potrf", [b"L", n, "a", n, "info"])
        case "triangular_solve":
            one = dtype.numpy.type(1).tobytes()
            return _Routine("trsm", [side, uplo, trans, letter("unit", b"UN"), m, n, one, "a", k, "b", m])
        case "lu":
            return _Routine("getrf", [m, n, "a", m, "pivots", "info"])
        case "qr":
            return _Routine("geqrf", [m, n, "a", m, "taus", *work(), "info"])
        case "pivoted_qr":
            return _Routine("geqp3", [m, n, "a", m, "pivots", "taus", *work(), *real_work(2 * n), "info"])
        case "householder_product":
            return _Routine(f"{orthogonal}gqr", [m, n, k, "a", m, "taus", *work(), "info"])
        case "householder_multiply":
            return _Routine(f"{orthogonal}mqr", [side, trans, m, n, k, "a", p, "taus", "c", m, *work(), "info"])
        case "tridiagonal_solve":
            return _Routine("gtsv", [m, n, "dl", "d", "du", "b", m, "info"])
    return None


def _spectral_routine(call: LibraryCall) -> _Routine:
    m, n, k, p, q = call.sizes.values()
    is_complex, has = call.dtype.is_complex, call.options.__contains__
    letter, work, real_work = partial(_letter, call), partial(_work, call), partial(_real_work, call)
    uplo, vectors = letter("lower", b"LU"), letter("vectors", b"VN")
    squares = k * k if has("vectors") else 0
    symmetric, values = ("he", ["w"]) if is_complex else ("sy", ["wr", "wi"])
    match call.name:
        case "eigh":
            reals, integers = 1 + 5 * n + 2 * squares, 3 + 5 * n
            sized_real_work: list[Shape | int] = [*real_work(reals), reals] if is_complex else []
            spaces = [*work(2 * squares), *sized_real_work, Shape(S32, [integers]), integers]
            return _Routine(f"{symmetric}evd", [vectors, uplo, n, "a", n, "w", *spaces, "info"])
        case "svd":
            job = letter("full", b"AS") if has("vectors") else b"N"
            arrays: list[str | int] = [m, n, "a", m, "s", "u", m, "vt", q]
            if has("qr_iteration"):
                return _Routine("gesvd", [job, job, *arrays, *work(squares), *real_work(5 * k), "info"])
            reals = 7 * k + (5 * squares + 2 * m * n if has("vectors") else 0)
            return _Routine("gesdd", [job, *arrays, *work(4 * squares), *real_work(reals), Shape(S32, [8 * k]), "info"])
        case "real_eig" | "complex_eig":
            jobs = letter("left", b"VN"), letter("right", b"VN")
            return _Routine("geev", [*jobs, n, "a", n, *values, "vl", n, "vr", n, *work(), *real_work(2 * n), "info"])
        case "real_schur" | "complex_schur":
            unused = Shape(S32, [n])  # for what only sorting needs
            spaces = [*work(), *real_work(n), unused]
            return _Routine("gees", [vectors, b"N", unused, n, "a", n, unused, *values, "vs", n, *spaces, "info"])
        case "hessenberg":
            return _Routine("gehrd", [n, p, q, "a", n, "taus", *work(), "info"])
    assert call.name == "tridiagonalize", call.name
    return _Routine(f"{symmetric}trd", [uplo, n, "a", n, "d", "e", "taus", *work(), "info"])


def blas_use(sizes: tuple[int, int, int], *, is_lone_blas: bool) -> BlasUse:
    """For a call whose loops have these lengths. One call of the BLAS forks its threads once, and LAPACK many times."""
    if max(sizes) <= tuning.BLAS_LARGEST_UNTHREADED:
        return BlasUse.NONE
    least = tuning.BLAS_WORTH_THREADS if is_lone_blas else tuning.LAPACK_WORTH_THREADS
    return BlasUse.THREADED if math.prod(sizes) >= least else BlasUse.SERIAL


def strategy(hero: Node, call: LibraryCall) -> Strategy:
    routine = _solver_routine(call) or _spectral_routine(call)
    if any(isinstance(x, int) and x > S32.max for x in routine.arguments):
        raise UnsupportedError(f"{hero.operands[0].shape} is too large for LAPACK's 32-bit sizes", hero.span)
    copies = {name: item for name, item in call.operands.items() if name not in call.results}
    if routine.function == "trsm":
        del copies["a"]  # the only large operand that is surely left alone
    workspaces = {str(i): x for i, x in enumerate(routine.arguments) if isinstance(x, Shape)}
    spaces = {"info": Shape(S32)} | copies | workspaces
    offsets, nbytes = {}, 0
    for name, shape in spaces.items():
        offsets[name] = nbytes
        nbytes += aligned(shape.nbytes)
    m, n = call.sizes["m"], call.sizes["n"]
    sizes, is_lone_blas = (m, n, max(call.sizes["k"], call.sizes["p"])), routine.function == "trsm" and call.batch == 1
    use = BlasUse.NONE if routine.function == "gtsv" else blas_use(sizes, is_lone_blas=is_lone_blas)
    fits_each_thread = use is BlasUse.NONE or (use is BlasUse.SERIAL and nbytes <= tuning.LAPACK_MOST_LOCAL_BYTES)
    is_parallel = call.batch > 1 and fits_each_thread
    emit = partial(_emit, hero, call, routine, offsets, is_parallel)
    cost = m * n * min(m, n)
    if is_parallel:
        phase = Phase(emit, call.batch, tuning.LAPACK_CALL_COST + cost, own_share=0)
        return Strategy(routine.function, [phase], local_bytes=nbytes, blas=use)
    return Strategy(routine.function, [Phase(emit, 1, call.batch * cost, own_share=0)], shared_bytes=nbytes, blas=use)


def _emit(
    hero: Node, call: LibraryCall, routine: _Routine, offsets: dict[str, int], is_parallel: bool, frame: Frame
) -> None:
    k, scratch = frame.k, frame.local if is_parallel else frame.shared
    library = "blas" if routine.function == "trsm" else "lapack"
    function = frame.imported(f"{library}.{_PREFIXES[call.dtype]}{routine.function}")
    pointers = {name: scratch.at(offset) for name, offset in offsets.items()}
    items = lanes.units(frame, call.batch) if is_parallel else lanes.loop(k, 0, call.batch)
    for item in items:
        for (name, shape), array in zip(call.results.items(), frame.outputs):
            pointers[name] = array.pointer.at(item * shape.nbytes)
            if name not in call.operands:
                pointers[name].zero(shape.nbytes)  # some options leave a result unwritten
        for (name, shape), array in zip(call.operands.items(), lanes.operand_buffers(frame, hero)):
            skipped = shape.dtype.itemsize if name == "dl" else 0  # gtsv's lower diagonal starts in the second row
            source = array.pointer.at(item * shape.nbytes + skipped)
            if name in pointers:
                pointers[name].copy_from(source, shape.nbytes - skipped)
            else:
                pointers[name] = source
        addresses = [_address(k, pointers, i, x) for i, x in enumerate(routine.arguments)]
        k.do(f"call void {function.name}({', '.join(map(str, addresses))})")


def _address(k: Kernel, pointers: dict[str, Pointer], number: int, argument: str | Shape | int | bytes) -> Pointer:
    """An array's address goes by its name, and a workspace's by its number among the arguments."""
    if isinstance(argument, int | bytes):
        return Pointer.table(k, struct.pack("i", argument) if isinstance(argument, int) else argument)
    return pointers[argument if isinstance(argument, str) else str(number)]
