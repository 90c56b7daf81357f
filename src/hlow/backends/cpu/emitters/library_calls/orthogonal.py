"""Batched QR, eigh and SVD of small real or complex matrices, one in each lane, by the steps that LAPACK takes.

A program's own code is a few calls. The work is in outlined kernels that take their sizes as arguments. What eigh and
SVD are given is finite, and zero in a triangle that eigh does not read: their decompositions see to that.
"""

from __future__ import annotations

from functools import partial

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.library_calls import householder, lanes
from hlow.backends.cpu.emitters.library_calls.bidiagonal import find_singular_values, rotate_to_upper
from hlow.backends.cpu.emitters.library_calls.matrices import Matrix, Number, outlined, unit_of, vectors_of
from hlow.backends.cpu.emitters.library_calls.qr_iteration import find_eigenvalues, norm_for
from hlow.backends.cpu.emitters.strategy import Frame, Phase, Strategy
from hlow.indexing.rounding import ceil_div, power_above
from hlow.ir import DType, Node
from hlow.ir.dtypes import S32, S64
from hlow.ir.library_calls import LibraryCall
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.target import Target
from hlow.llvm.values import Value

_MOST_COLUMNS = 12  # that a method of `_Group` takes, besides its matrices and with their padding


def strategy(hero: Node, call: LibraryCall, target: Target) -> Strategy:
    width = min(tuning.SOLVER_REGISTERS * target.lanes(call.dtype.real), max(power_above(call.batch), 4))
    m, n, shapes = call.sizes["m"], call.sizes["n"], [*call.operands.values(), *call.results.values()]
    elements = sum(shape.size for shape in shapes) + min(m, n) ** 2 + _MOST_COLUMNS * (max(m, n) + 2)
    work = m * n * (min(m, n) + 8) * (4 if call.dtype.is_complex else 1) * (12 if "info" in call.results else 3)
    phase = Phase(partial(_emit, hero, call, width), ceil_div(call.batch, width), work, own_share=1 / (m + n))
    return Strategy(f"small {call.name}", [phase], local_bytes=elements * width * call.dtype.itemsize)


def _emit(hero: Node, call: LibraryCall, width: int, frame: Frame) -> None:
    for number in lanes.units(frame, ceil_div(call.batch, width)):
        getattr(_Group(frame, hero, call, width, frame.k.as_value(number * width, S64)), call.name)()


class _Group:
    """The items of a batch that share vectors, from `first` on. The batch's last stands in for any beyond it."""

    def __init__(self, frame: Frame, hero: Node, call: LibraryCall, width: int, first: Value) -> None:
        self.k, self.call, self.width, self.first = frame.k, call, width, first
        self.m, self.n, self.has = call.sizes["m"], call.sizes["n"], call.options.__contains__
        self.inputs = dict(zip(call.operands, lanes.operand_buffers(frame, hero)))
        self.outputs = dict(zip(call.results, frame.outputs))
        self.last = self.k.min(call.batch - 1 - first, width - 1)  # the last lane with an item of its own
        self.scratch, self.used = frame.local, 0
        self.parts = 1 + call.dtype.is_complex
        self.d, self.e, self.ranks, self.status = (self.column(call.dtype.real) for _ in range(4))
        self.ranked = 0

    def qr(self) -> None:
        a, taus, count = self.load("a"), self.column(), min(self.m, self.n)
        householder.factor_qr(self.k, a, self.m, self.n, taus, self.d)
        with self.k.loop(0, count) as j:
            a[j, j] = self.d[j].real
        self.store("a", a)
        self.store("taus", taus)

    def householder_product(self) -> None:
        a, taus, q, count = self.load("a"), self.load("taus"), self.identity(self.m, self.n), self.call.sizes["k"]
        with self.k.loop(0, count) as j:
            a[j, j] = 1
        householder.multiply_by_q(self.k, q, self.m, self.n, a, taus, count, is_identity=True)
        self.store("a", q)

    def eigh(self) -> None:
        k, n, d, e = self.k, self.n, self.d, self.e
        a, taus, length = self.load("a"), self.column(), n if self.has("vectors") else 0
        z = self.identity(length, length)
        unit = self.normalised(a)
        # The upper triangle is the lower one, read backwards.
        backwards = a.reversed(n, n), z.reversed(n, n), d.reversed(n), e.reversed(n + 1)
        a, q, diagonal, beside = (a, z, d, e) if self.has("lower") else backwards
        e[0] = e[n] = 0
        householder.tridiagonalize(k, a, n, taus, diagonal, beside, self.column())
        if length:
            householder.multiply_by_q(k, q.corner(1, 1), n - 1, n - 1, a.corner(1), taus, n - 1, is_identity=True)
        find_eigenvalues(k, d, e, n, z, length * self.parts, self.status)
        self.store_values("w", n, unit, sign=1)
        self.store_vectors("a", z)

    def svd(self) -> None:
        """A = U S V', where the prime does not conjugate. Of a wide matrix, the transpose is reduced."""
        k, m, n, sizes = self.k, self.m, self.n, self.call.sizes
        a, count, wanted = self.load("a"), min(m, n), self.has("vectors")
        unit = self.normalised(a)
        u, v = self.identity(m * wanted, sizes["p"]), self.identity(n * wanted, sizes["q"])
        if self.starts_with_qr():
            tall, basis, columns = (a, u, sizes["p"]) if m >= n else (a.transposed(), v, sizes["q"])
            taus, r = self.column(), self.matrix(count, count)
            householder.factor_qr(k, tall, max(m, n), count, taus, self.d)
            with k.loop(0, count) as j:
                with k.loop(0, count) as i:
                    r[i, j] = tall[i, j].where(i < j, 0)
                r[j, j] = self.d[j].real
            self.diagonalize(r if m >= n else r.transposed(), count, count, u, count, v, count)
            if wanted:
                householder.multiply_by_q(k, basis, max(m, n), columns, tall, taus, count, is_identity=False)
        else:
            self.diagonalize(a, m, n, u, sizes["p"], v, sizes["q"])
        self.store_values("s", count, unit, sign=-1)
        self.store_vectors("u", u)
        self.store_vectors("vt", v, is_transposed=True)

    def starts_with_qr(self) -> bool:
        """Where LAPACK does, since that affects the signs."""
        ratio = 1.6 if self.has("qr_iteration") else 17 / 9 if self.call.dtype.is_complex else 11 / 6
        return max(self.m, self.n) >= int(min(self.m, self.n) * ratio)

    def diagonalize(self, a: Matrix, m: int, n: int, u: Matrix, p: int, v: Matrix, q: int) -> None:
        """`u` is an m x p identity, and `v` an n x q one."""
        k, d, e, long, short = self.k, self.d, self.e, max(m, n), min(m, n)
        tall, left, columns, right = (a, u, p, v) if m >= n else (a.transposed(), v, q, u)
        left_taus, right_taus = self.column(), self.column()
        e[0] = e[short] = 0
        householder.bidiagonalize(k, tall, long, short, left_taus, right_taus, d, e)
        scale = self.parts if self.has("vectors") else 0
        if scale:
            rows, rest = tall.corner(0, 1).transposed(), short - 1
            householder.multiply_by_q(k, left, long, columns, tall, left_taus, short, is_identity=True)
            householder.multiply_by_q(k, right.corner(1, 1), rest, rest, rows, right_taus, rest, is_identity=True)
        if m < n:
            rotate_to_upper(k, d, e, short, u.parts()[0], m * scale)
        if short == 1 and not self.has("qr_iteration"):  # gesdd gives a lone value's sign to U
            u, m, v, n = v, n, u, m
        find_singular_values(k, d, e, short, u, m * scale, v, n * scale, self.status)

    # Scratch memory.

    def matrix(self, rows: int, columns: int, dtype: DType | None = None) -> Matrix:
        rows += rows > 0 and rows % 8 == 0  # or a row's elements would fall in the same few cache sets
        matrix = Matrix.packed(self.scratch.at(self.used), dtype or self.call.dtype, self.width, rows)
        self.used += rows * columns * self.width * matrix.dtype.itemsize
        return matrix

    def column(self, dtype: DType | None = None) -> Matrix:
        return self.matrix(max(self.m, self.n) + 1, 1, dtype)

    def identity(self, rows: int, columns: int) -> Matrix:
        start, matrix = self.used, self.matrix(rows, columns)
        if rows:
            matrix.pointer.zero(self.used - start)
            with self.k.loop(0, min(rows, columns)) as j:
                matrix[j, j] = 1
        return matrix

    def normalised(self, a: Matrix) -> Value:
        """Scale a matrix for the QR iteration, and give what it was divided by."""
        normalise(self.k, a.parts()[0], self.m * self.parts, self.n, self.status)
        return self.status[0].real

    # To and from the arrays.

    def load(self, name: str) -> Matrix:
        item = self.call.operands[name]
        rows, columns = item.dims[0], item.size // item.dims[0]
        matrix = self.matrix(rows, columns)
        source = self.inputs[name].pointer.at(self.first * item.nbytes)
        gather(self.k, matrix.parts()[0], source, rows * self.parts, columns, self.last)
        return matrix

    def store(self, name: str, matrix: Matrix, factor: Value | None = None, *, is_transposed: bool = False) -> None:
        item, real = self.call.results[name], self.call.dtype.real
        rows, columns = item.dims[0], item.size // item.dims[0]
        step = item.dtype.itemsize
        layout = (columns, rows, rows * step, step) if is_transposed else (rows, columns, step, rows * step)
        factor = self.d.number(1).real if factor is None else factor
        start = self.outputs[name].pointer.at(self.first * item.nbytes)
        for i, part in enumerate(matrix.parts()):
            scatter(self.k, part, factor, self.ranks, self.ranked, start.at(i, real), *layout, item.nbytes, self.last)

    def store_values(self, name: str, count: int, unit: Value, *, sign: int) -> None:
        """In rising or falling order, which the vectors then follow; and `info`."""
        k, real = self.k, self.call.dtype.real
        rank(k, self.d, count, self.d.number(sign), self.ranks)
        self.ranked = count
        self.store(name, self.d.transposed(), unit, is_transposed=True)
        with k.loop(0, self.last + 1) as lane:
            info = self.status.pointer.at(lane, real).load(real).cast(S32)
            self.outputs["info"].pointer.at(self.first + lane, S32).store(info)

    def store_vectors(self, name: str, vectors: Matrix, *, is_transposed: bool = False) -> None:
        if self.has("vectors"):
            self.store(name, vectors, is_transposed=is_transposed)
        else:
            nbytes = self.call.results[name].nbytes
            self.outputs[name].pointer.at(self.first * nbytes).zero((self.last + 1) * nbytes)


@outlined
def gather(k: Kernel, to: Matrix, source: Pointer, length: Value, columns: Value, last: Value) -> None:
    """Each lane takes one item of an array, whose columns are `length` real numbers."""
    dtype, items = to.dtype, [source.at(k.min(lane, last) * (length * columns), to.dtype) for lane in range(to.lanes)]
    with k.loop(0, columns) as j, k.loop(0, length) as i:
        vector = k.poison(dtype, to.lanes)
        for lane, item in enumerate(items):
            vector = vector.with_lane(lane, item.at(j * length + i, dtype).load(dtype))
        vectors_of(to.corner(0, j))[i] = vector


@outlined
def scatter(
    k: Kernel, source: Matrix, factor: Value, ranks: Matrix, ranked: Value,
    to: Pointer, rows: Value, columns: Value, down: Value, across: Value, item_bytes: Value, last: Value,
) -> None:  # fmt: skip
    """Each lane gives one item, times its factor. The first `ranked` columns go to the places that `ranks` has."""
    with k.loop(0, columns) as j:
        places = k.select(j < ranked, ranks[j].real.cast(S32), j.cast(S32))
        items = [to.at(k.min(lane, last) * item_bytes) for lane in range(source.lanes)]
        starts = [item.at(places.lane(lane).cast(S64) * across) for lane, item in enumerate(items)]
        with k.loop(0, rows) as i:
            vector = source[i, j].real * factor + 0  # a zero's sign may depend on the other lanes
            for lane, start in enumerate(starts):
                start.at(i * down).store(vector.lane(lane))


@outlined
def normalise(k: Kernel, a: Matrix, length: Value, columns: Value, unit: Matrix) -> None:
    """Divide by a power of two, the `unit`."""
    total = k.variable(a.number(0).real)
    with k.loop(0, columns) as j, k.loop(0, length) as i:
        total.set(total.get() + abs(vectors_of(a.corner(0, j))[i]))
    unit[0] = found = unit_of(total.get() * (1 / norm_for(a.dtype)))
    with k.loop(0, columns) as j, k.loop(0, length) as i:
        vectors_of(a.corner(0, j))[i] *= 1 / found


@outlined
def rank(k: Kernel, values: Matrix, count: Value, sign: Number, ranks: Matrix) -> None:
    """Where a stable sort of the values, times the sign, would put each."""
    with k.loop(0, count) as j:
        own, ahead = (values[j] * sign).real, k.variable(values.number(0).real)
        with k.loop(0, j) as i:
            ahead.set(ahead.get() + k.select((values[i] * sign).real <= own, values.number(1).real, 0))
        with k.loop(j + 1, count) as i:
            ahead.set(ahead.get() + k.select((values[i] * sign).real < own, values.number(1).real, 0))
        ranks[j] = ahead.get()
