"""Dots: hlow's own GEMM, or a BLAS call if the options ask for one. In XLA: DotOpEmitter and DotThunk."""

from __future__ import annotations

from functools import partial

from hlow.analysis.matmuls import Dot
from hlow.backends.cpu.emitters.gemm.driver import gemm_strategy
from hlow.backends.cpu.emitters.gemm.epilogue import store_line
from hlow.backends.cpu.emitters.gemm.microkernel import Word
from hlow.backends.cpu.emitters.gemm.operands import Operand
from hlow.backends.cpu.emitters.gemm.spans import IndexSpan, each, shifted
from hlow.backends.cpu.emitters.lines import units
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase, Strategy
from hlow.backends.cpu.runtime.abi import BlasUse
from hlow.buffers.alignment import aligned
from hlow.indexing import ZERO, Index
from hlow.ir import Node
from hlow.ir.dtypes import F32, S32, U8
from hlow.ir.records import NamedTuple
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


def strategy(job: Job, hero: Node) -> Strategy:
    dot = Dot(hero)
    fits_blas = dot.accumulator.is_float and all(x.shape.size <= S32.max for x in (dot.node, *dot.node.operands))
    if job.options.dot_strategy == "blas" and fits_blas and not job.rows:
        from hlow.backends.cpu.emitters.library_calls.lapack import blas_use  # with it come the FFTs and solvers

        blas = _Blas(dot)
        cost = dot.rows * dot.columns * dot.depth / job.target.lanes(dot.accumulator)
        use = blas_use((dot.rows, dot.columns, dot.depth), is_lone_blas=dot.batches == 1)
        phase = Phase(blas.emit, dot.batches, cost, multiple=dot.batches if use is BlasUse.THREADED else 1)
        return Strategy("blas", [phase], local_bytes=blas.local_bytes, blas=use)
    return gemm_strategy(job, dot)


class _BlasMatrix(NamedTuple):
    """An operand as BLAS takes it."""

    operand: Operand
    is_contracting_last: bool
    stride: int
    copy: int | None  # its offset in the thread's memory, if BLAS cannot read it where it is


class _Blas:
    """One call for each batch. BLAS is column-major, so it is asked for the result's transpose."""

    def __init__(self, dot: Dot) -> None:
        self.dot, self.dtype = dot, dot.accumulator
        self.local_bytes = aligned(dot.rows * dot.columns * self.dtype.itemsize)
        self.left, self.right = (self._matrix(Operand(dot, Word(self.dtype), is_left=x)) for x in (True, False))

    def _matrix(self, x: Operand) -> _BlasMatrix:
        depth = self.dot.depth
        line, step = x.stride(x.line) or 0, x.stride(x.step) or 0
        if step == 1 and line >= depth:
            return _BlasMatrix(x, True, line, None)
        if line == 1 and step >= x.lines:
            return _BlasMatrix(x, False, step, None)
        start = self.local_bytes
        self.local_bytes += aligned(x.lines * depth * self.dtype.itemsize)
        return _BlasMatrix(x, True, depth, start)

    def emit(self, frame: Frame) -> None:
        k, dot, dtype, left, right = frame.k, self.dot, self.dtype, self.left, self.right

        def boxed(*values: Value) -> list[Pointer]:
            boxes = [Pointer.stack(k, 8, align=8) for _ in values]
            for box, value in zip(boxes, values):
                box.store(value)
            return boxes

        transposes = right.is_contracting_last, not left.is_contracting_last
        flags = boxed(*[k.constant(ord("T" if flip else "N"), U8) for flip in transposes])
        sizes = dot.columns, dot.rows, dot.depth, right.stride, left.stride
        columns, rows, depth, right_stride, left_stride = boxed(*[k.constant(n, S32) for n in sizes])
        one, zero = boxed(k.constant(1, dtype), k.constant(0, dtype))
        function = frame.imported("blas.sgemm" if dtype is F32 else "blas.dgemm")
        for (batch,) in units(frame, dot.batches):
            x, y = self._address(frame, left, batch), self._address(frame, right, batch)
            arguments = *flags, columns, rows, depth, one, y, right_stride, x, left_stride, zero, frame.local, columns
            k.do(f"call void {function.name}({', '.join(map(str, arguments))})")
            with each(k, dot.rows) as row:
                sums = shifted(frame.local, row * dot.columns, dtype)
                store_line(
                    frame, dot.node, sums, IndexSpan.whole(dot.columns), dot.columns, partial(dot.result, batch, row)
                )

    def _address(self, frame: Frame, matrix: _BlasMatrix, batch: Index) -> Pointer:
        x = matrix.operand
        if matrix.copy is None:
            return x.address(frame, batch, ZERO, ZERO)
        copy = frame.local.at(matrix.copy)
        with each(frame.k, x.lines) as line:
            x.copy_line(
                frame, batch, line, IndexSpan.whole(self.dot.depth), shifted(copy, line * matrix.stride, self.dtype)
            )
        return copy
