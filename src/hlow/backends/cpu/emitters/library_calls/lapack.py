"""Calls to SciPy's LAPACK and BLAS, which take every argument by address and overwrite their operands."""

from __future__ import annotations

import struct
from functools import partial
from typing import NamedTuple

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.library_calls import lanes
from hlow.backends.cpu.emitters.strategy import Frame, Phase, Strategy
from hlow.buffers.alignment import aligned
from hlow.errors import UnsupportedError
from hlow.ir import Node, Shape
from hlow.ir.dtypes import C64, C128, F32, F64, S32
from hlow.ir.library_calls import LibraryCall
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer

_PREFIXES = {F32: "s", F64: "d", C64: "c", C128: "z"}
_BLOCK = 64  # no less than LAPACK's block sizes


class _Call(NamedTuple):
    """An argument is the name of one of the routine's arrays, a workspace, a whole number, or constant bytes."""

    function: str
    arguments: list[str | Shape | int | bytes]


def _letter(routine: LibraryCall, option: str, letters: bytes) -> bytes:
    return letters[:1] if option in routine.options else letters[1:]


def _work(routine: LibraryCall, least: int = 0) -> list[Shape | int]:
    """A workspace and its size: LAPACK's documented least, plus room to work in blocks."""
    size = least + 2 * _BLOCK * (routine.sizes["m"] + routine.sizes["n"] + _BLOCK)
    return [Shape(routine.dtype, [size]), size]


def _real_work(routine: LibraryCall, size: int) -> list[Shape]:
    return [Shape(routine.dtype.real, [size])] if routine.dtype.is_complex else []


def _solver_call(routine: LibraryCall) -> _Call | None:
    m, n, k, p, _ = routine.sizes.values()
    dtype, is_complex, has = routine.dtype, routine.dtype.is_complex, routine.options.__contains__
    letter, work, real_work = partial(_letter, routine), partial(_work, routine), partial(_real_work, routine)
    uplo, side, orthogonal = letter("lower", b"LU"), letter("left", b"LR"), "un" if is_complex else "or"
    trans = b"C" if has("adjoint") and is_complex else b"T" if has("adjoint") or has("transpose") else b"N"
    match routine.name:
        case "cholesky":
            return _Call("potrf", [b"L", n, "a", n, "info"])
        case "triangular_solve":
            one = dtype.numpy.type(1).tobytes()
            return _Call("trsm", [side, uplo, trans, letter("unit", b"UN"), m, n, one, "a", k, "b", m])
        case "lu":
            return _Call("getrf", [m, n, "a", m, "pivots", "info"])
        case "qr":
            return _Call("geqrf", [m, n, "a", m, "taus", *work(), "info"])
        case "pivoted_qr":
            return _Call("geqp3", [m, n, "a", m, "pivots", "taus", *work(), *real_work(2 * n), "info"])
        case "householder_product":
            return _Call(f"{orthogonal}gqr", [m, n, k, "a", m, "taus", *work(), "info"])
        case "householder_multiply":
            return _Call(f"{orthogonal}mqr", [side, trans, m, n, k, "a", p, "taus", "c", m, *work(), "info"])
        case "tridiagonal_solve":
            return _Call("gtsv", [m, n, "dl", "d", "du", "b", m, "info"])
    return None


def _spectral_call(routine: LibraryCall) -> _Call:
    m, n, k, p, q = routine.sizes.values()
    is_complex, has = routine.dtype.is_complex, routine.options.__contains__
    letter, work, real_work = partial(_letter, routine), partial(_work, routine), partial(_real_work, routine)
    uplo, vectors, squares = letter("lower", b"LU"), letter("vectors", b"VN"), k * k * has("vectors")
    symmetric, values = ("he", ["w"]) if is_complex else ("sy", ["wr", "wi"])
    match routine.name:
        case "eigh":
            reals, integers = 1 + 5 * n + 2 * squares, 3 + 5 * n
            sized_real_work: list[Shape | int] = [*real_work(reals), reals] if is_complex else []
            spaces = [*work(2 * squares), *sized_real_work, Shape(S32, [integers]), integers]
            return _Call(f"{symmetric}evd", [vectors, uplo, n, "a", n, "w", *spaces, "info"])
        case "svd":
            job = letter("full", b"AS") if has("vectors") else b"N"
            arrays: list[str | int] = [m, n, "a", m, "s", "u", m, "vt", q]
            if has("qr_iteration"):
                return _Call("gesvd", [job, job, *arrays, *work(squares), *real_work(5 * k), "info"])
            reals = 7 * k + (5 * squares + 2 * m * n) * has("vectors")
            return _Call("gesdd", [job, *arrays, *work(4 * squares), *real_work(reals), Shape(S32, [8 * k]), "info"])
        case "real_eig" | "complex_eig":
            jobs = letter("left", b"VN"), letter("right", b"VN")
            return _Call("geev", [*jobs, n, "a", n, *values, "vl", n, "vr", n, *work(), *real_work(2 * n), "info"])
        case "real_schur" | "complex_schur":
            unused = Shape(S32, [n])  # for what only sorting needs
            spaces = [*work(), *real_work(n), unused]
            return _Call("gees", [vectors, b"N", unused, n, "a", n, unused, *values, "vs", n, *spaces, "info"])
        case "hessenberg":
            return _Call("gehrd", [n, p, q, "a", n, "taus", *work(), "info"])
    assert routine.name == "tridiagonalize", routine.name
    return _Call(f"{symmetric}trd", [uplo, n, "a", n, "d", "e", "taus", *work(), "info"])


def strategy(hero: Node, routine: LibraryCall) -> Strategy:
    call = _solver_call(routine) or _spectral_call(routine)
    if any(isinstance(x, int) and x > S32.max for x in call.arguments):
        raise UnsupportedError(f"{hero.operands[0].shape} is too large for LAPACK's 32-bit sizes", hero.span)
    copies = {name: item for name, item in routine.operands.items() if name not in routine.results}
    if call.function == "trsm":
        del copies["a"]  # the only large operand that is surely left alone
    spaces = {"info": Shape(S32)} | copies | {str(i): x for i, x in enumerate(call.arguments) if isinstance(x, Shape)}
    offsets, nbytes = {}, 0
    for name, shape in spaces.items():
        offsets[name], nbytes = nbytes, nbytes + aligned(shape.nbytes)
    m, n = routine.sizes["m"], routine.sizes["n"]
    side_by_side = routine.batch > 1 and (max(m, n) <= tuning.LAPACK_LARGEST_PARALLEL or call.function == "gtsv")
    emit, cost = partial(_emit, hero, routine, call, offsets, side_by_side), m * n * min(m, n)
    if side_by_side:
        phase = Phase(emit, routine.batch, tuning.LAPACK_CALL_COST + cost, own_share=0)
        return Strategy(call.function, [phase], local_bytes=nbytes)
    return Strategy(call.function, [Phase(emit, 1, routine.batch * cost, own_share=0)], shared_bytes=nbytes)


def _emit(
    hero: Node, routine: LibraryCall, call: _Call, offsets: dict[str, int], side_by_side: bool, frame: Frame
) -> None:
    k, scratch = frame.k, frame.local if side_by_side else frame.shared
    library = "blas" if call.function == "trsm" else "lapack"
    function = frame.imported(f"{library}.{_PREFIXES[routine.dtype]}{call.function}")
    places = {name: scratch.at(offset) for name, offset in offsets.items()}
    for item in lanes.units(frame, routine.batch) if side_by_side else lanes.steps(k, 0, routine.batch):
        for (name, shape), array in zip(routine.results.items(), frame.outputs):
            places[name] = array.pointer.at(item * shape.nbytes)
            if name not in routine.operands:
                places[name].zero(shape.nbytes)  # some options leave a result unwritten
        for (name, shape), array in zip(routine.operands.items(), lanes.operand_buffers(frame, hero)):
            skipped = shape.dtype.itemsize * (name == "dl")  # gtsv's lower diagonal starts in the second row
            source = array.pointer.at(item * shape.nbytes + skipped)
            if name in places:
                places[name].copy_from(source, shape.nbytes - skipped)
            else:
                places[name] = source
        addresses = [_address(k, places, i, x) for i, x in enumerate(call.arguments)]
        k.do(f"call void {function.name}({', '.join(map(str, addresses))})")


def _address(k: Kernel, places: dict[str, Pointer], number: int, argument: str | Shape | int | bytes) -> Pointer:
    """An array's place goes by its name, and a workspace's by its number among the arguments."""
    if isinstance(argument, int | bytes):
        return Pointer.table(k, struct.pack("i", argument) if isinstance(argument, int) else argument)
    return places[argument if isinstance(argument, str) else str(number)]
