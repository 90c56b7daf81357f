"""The vocabulary of LIBRARY_CALL instructions: factorisations and solvers, each with the meaning that LAPACK gives it.

An instruction's arrays are as LAPACK and cuSOLVER want them: one batch axis, then a matrix by columns
([batch, columns, rows]), then an axis of two parts if its numbers are complex. None is empty. `call` hides all that.
Pivots count from 1, and an `info` of 0 is success.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlow.errors import ShapeError, UnsupportedError
from hlow.ir import Dims, DType, Node, Op, Shape, TupleShape, build, make
from hlow.ir.dtypes import C64, C128, F32, F64, S32
from hlow.ir.records import NamedTuple, dataclass
from hlow.ir.slices import take


class _Arrays(NamedTuple):
    """Each array is `name:type:sizes`. A result that shares an operand's name takes its place, as in LAPACK.

    The type is T (the call's), R (its real type) or I (s32). Each size is a letter; k is min(m, n) if no operand
    has it.
    """

    operands: str
    results: str


SIGNATURES = {
    # Reads and writes only the lower triangle.
    "cholesky": _Arrays("a:T:nn", "a:T:nn info:I:"),
    # Options: left, lower, unit, and transpose or adjoint.
    "triangular_solve": _Arrays("a:T:kk b:T:mn", "b:T:mn"),
    "lu": _Arrays("a:T:mn", "a:T:mn pivots:I:k info:I:"),
    "qr": _Arrays("a:T:mn", "a:T:mn taus:T:k"),
    "pivoted_qr": _Arrays("a:T:mn pivots:I:n", "a:T:mn pivots:I:n taus:T:k"),
    "householder_product": _Arrays("a:T:mn taus:T:k", "a:T:mn"),
    # Options: left, adjoint.
    "householder_multiply": _Arrays("a:T:pk taus:T:k c:T:mn", "c:T:mn"),
    # Options: lower, vectors.
    "eigh": _Arrays("a:T:nn", "a:T:nn w:R:n info:I:"),
    # Options: vectors, full, qr_iteration. Without vectors, p and q are 1.
    "svd": _Arrays("a:T:mn", "s:R:k u:T:mp vt:T:qn info:I:"),
    # Options: left, right. A real matrix's conjugate pair of vectors is held as two columns, of their parts.
    "real_eig": _Arrays("a:T:nn", "wr:T:n wi:T:n vl:T:nn vr:T:nn info:I:"),
    "complex_eig": _Arrays("a:T:nn", "w:T:n vl:T:nn vr:T:nn info:I:"),
    # Options: vectors.
    "real_schur": _Arrays("a:T:nn", "a:T:nn vs:T:nn wr:T:n wi:T:n info:I:"),
    "complex_schur": _Arrays("a:T:nn", "a:T:nn vs:T:nn w:T:n info:I:"),
    # Reduces rows and columns p to q, counting from 1. Here and in the next, the last of taus and of e is 0.
    "hessenberg": _Arrays("a:T:nn", "a:T:nn taus:T:n info:I:"),
    # Options: lower.
    "tridiagonalize": _Arrays("a:T:nn", "a:T:nn d:R:n e:R:n taus:T:n info:I:"),
    # The first of dl and the last of du are not read.
    "tridiagonal_solve": _Arrays("dl:T:m d:T:m du:T:m b:T:mn", "b:T:mn info:I:"),
}
SHORT_FFT = "short_fft"  # see `backends.cpu.passes.fft`


@dataclass(frozen=True)
class LibraryCall:
    """What the attributes of an instruction in SIGNATURES say."""

    name: str
    dtype: DType
    options: frozenset[str]
    batch: int
    sizes: dict[str, int]

    @staticmethod
    def of(node: Node) -> LibraryCall:
        attrs = node.attrs
        sizes = {letter: attrs[letter] for letter in "mnkpq"}
        return LibraryCall(attrs["name"], attrs["element_type"], frozenset(attrs["options"]), attrs["batch"], sizes)

    @property
    def operands(self) -> dict[str, Shape]:
        """By name, the shape of one item of the batch, as mathematics sees it."""
        return self._shapes(SIGNATURES[self.name].operands)

    @property
    def results(self) -> dict[str, Shape]:
        return self._shapes(SIGNATURES[self.name].results)

    def _shapes(self, arrays: str) -> dict[str, Shape]:
        types = {"T": self.dtype, "R": self.dtype.real, "I": S32}
        fields = [array.split(":") for array in arrays.split()]
        return {name: Shape(types[kind], [self.sizes[n] for n in letters]) for name, kind, letters in fields}


def call(name: str, *operands: Node, p: int = 1, q: int = 1, **options: bool) -> list[Node]:
    """The results of a library call on ordinary arrays, with any batch axes. The operands' shapes are checked."""
    batch, sizes = _sizes_of(name, operands)
    sizes = {"m": sizes["n"], "k": min(sizes.get("m", sizes["n"]), sizes["n"]), "p": p, "q": q} | sizes
    chosen = sorted(option for option, is_on in options.items() if is_on)
    settings = LibraryCall(name, operands[0].dtype, frozenset(chosen), math.prod(batch), sizes)
    _check(settings, batch, operands)
    wanted = {key: shape.with_dims(batch + shape.dims) for key, shape in settings.results.items()}
    if not all(x.shape.size for x in operands):
        given = dict(zip(settings.operands, operands))
        return [given[key] if key in given else build.full(shape, 0) for key, shape in wanted.items()]
    node = make(
        Op.LIBRARY_CALL,
        *[_stored(x, len(batch)) for x in operands],
        shape=TupleShape(tuple(_stored_shape(shape, settings.batch) for shape in settings.results.values())),
        origin=None,
        name=name,
        batch=settings.batch,
        element_type=settings.dtype,
        options=chosen,
        **sizes,
    )
    return [_restored(x, shape, len(batch)) for x, shape in zip(build.elements(node), wanted.values())]


def _sizes_of(name: str, operands: Sequence[Node]) -> tuple[Dims, dict[str, int]]:
    patterns = [array.split(":")[2] for array in SIGNATURES[name].operands.split()]
    sizes: dict[str, int] = {}
    for x, letters in zip(operands, patterns, strict=True):
        if x.shape.rank < len(letters):
            raise ShapeError(f"expected {'matrices' if len(letters) == 2 else 'vectors'}, not {x.shape}")
        sizes = dict(zip(letters, x.dims[-len(letters) :])) | sizes
    return operands[0].dims[: -len(patterns[0])], sizes


def _check(settings: LibraryCall, batch: Dims, operands: Sequence[Node]) -> None:
    if settings.dtype not in (F32, F64, C64, C128):
        raise ShapeError(f"expected f32, f64, c64 or c128 elements, not {operands[0].shape}")
    for x, item in zip(operands, settings.operands.values()):
        if x.shape != (wanted := item.with_dims(batch + item.dims)):
            raise ShapeError(f"expected an operand {wanted}, not {x.shape}")
    if any(item.size > S32.max for item in (*settings.operands.values(), *settings.results.values())):
        raise UnsupportedError(f"a matrix to factor or solve may have at most {S32.max} elements")


def _stored_shape(item: Shape, batch: int) -> Shape:
    pair = (2,) if item.dtype.is_complex else ()
    return Shape(item.dtype.real, (batch, *item.dims[::-1], *pair))


def _stored(x: Node, batch_rank: int) -> Node:
    x = transposed(x) if x.shape.rank - batch_rank == 2 else x
    return as_pairs(build.reshape(x, (math.prod(x.dims[:batch_rank]), *x.dims[batch_rank:])))


def _restored(x: Node, shape: Shape, batch_rank: int) -> Node:
    x = from_pairs(x) if shape.dtype.is_complex else x
    x = build.reshape(x, shape.dims[:batch_rank] + x.dims[1:])
    return transposed(x) if shape.rank - batch_rank == 2 else x


def transposed(x: Node) -> Node:
    """Each matrix transposed."""
    rank = x.shape.rank
    if rank < 2:
        raise ShapeError(f"expected matrices, not {x.shape}")
    swap = (*range(rank - 2), rank - 1, rank - 2)
    return x.operands[0] if x.op is Op.TRANSPOSE and x.attrs["dimensions"] == swap else build.transpose(x, swap)


def as_pairs(x: Node) -> Node:
    """Complex numbers as a last axis of their two parts; real ones as they are."""
    return build.stack([make(Op.REAL, x), make(Op.IMAG, x)], x.shape.rank) if x.dtype.is_complex else x


def from_pairs(x: Node) -> Node:
    return make(Op.COMPLEX, take(x, -1, 0), take(x, -1, 1))
