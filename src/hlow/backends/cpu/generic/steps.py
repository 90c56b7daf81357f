"""Writing a generic program's steps: which kernel each calls, on which rows, and where the temporaries lie.

A vector kernel wants a row of each operand to be contiguous, or else one vector that serves all along it. An operand
that is neither is copied first, by a scalar kernel, which takes any strides.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlow.backends.cpu import tuning
from hlow.backends.cpu.generic.views import Block, Loop, View, loops_over
from hlow.backends.cpu.runtime.steps import ARRAYS, COPY, DATA, FIRST_INPUT, SCRATCH, kernel_name
from hlow.buffers.alignment import aligned
from hlow.ir import Dims, DType, Op
from hlow.ir.records import NamedTuple
from hlow.ir.trees import Array
from hlow.llvm.target import Target

_MOST_LANES = 32
_OVERREAD = _MOST_LANES * 8  # bytes beyond a short array that a kernel may read


class GenericKernel(NamedTuple):
    name: str
    lanes: int
    cost: float  # of an element
    arithmetic: float = 0  # the part of that which a fused kernel would pay too


@functools.cache
def vector_kernel(op: Op | None, dtypes: tuple[DType, ...], attrs: tuple[Any, ...], target: Target) -> GenericKernel:
    """For an elementwise op, or a copy. A cheap one does several registers at a time, which share its loop's cost."""
    register = min(target.vector_bytes // max(dtype.itemsize for dtype in dtypes), _MOST_LANES)
    cost = op.row.cost if op else 0
    lanes = min(tuning.GENERIC_REGISTERS * register, _MOST_LANES) if cost <= tuning.GENERIC_CHEAP_OP else register
    name = kernel_name(op.text if op else COPY, lanes, dtypes, dict(zip(op.row.attrs, attrs)) if op else None)
    return GenericKernel(
        name, lanes, (cost + len(dtypes)) / register + tuning.GENERIC_TRIP_COST / lanes, cost / register
    )


@functools.cache
def scalar_kernel(op: str, *dtypes: DType, cost: int = 0) -> GenericKernel:
    return GenericKernel(kernel_name(op, 1, dtypes), 1, cost + len(dtypes))


def bits_type(view: View) -> DType:
    return DType.integer(8 * view.itemsize, signed=False)


class Steps:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._steps: list[tuple[int, Sequence[View], list[Loop]]] = []
        self._data = bytearray()
        self._widened: dict[tuple[Any, ...], View] = {}
        self.kernels: dict[str, int] = {}
        self.cost = self.arithmetic = 0.0

    def temporary(self, itemsize: int, dims: Dims) -> View:
        """It has room for a whole vector."""
        return View.whole(Block(SCRATCH, 0, aligned(max(math.prod(dims), _MOST_LANES) * itemsize)), itemsize, dims)

    def constant(self, value: Array) -> View:
        return View.whole(self._placed(value.tobytes()), value.itemsize, value.shape)

    def call(self, kernel: GenericKernel, *views: View, keeps_order: bool = False) -> None:
        """Add a step of a scalar kernel."""
        loops = loops_over(views)
        if loops[-1].trips < tuning.GENERIC_SHORT_ROW and not keeps_order:
            loops.sort(key=lambda loop: loop.trips)
        self._add(kernel, views, loops)

    def copy(self, source: View, out: View) -> None:
        if 0 in source.dims:
            return
        dtype, loops = bits_type(out), loops_over([out, source])
        kernel, (trips, (written, read)) = vector_kernel(None, (dtype, dtype), (), self._target), loops[-1]
        if trips < kernel.lanes or written != out.itemsize or read not in (0, out.itemsize):
            self.call(scalar_kernel(COPY, dtype, dtype), out, source)
        else:
            views = [out, source if read else self._widen(source, kernel.lanes)]
            self._add(kernel, views, loops_over(views))

    def copied(self, source: View) -> View:
        out = self.temporary(source.itemsize, source.dims)
        self.copy(source, out)
        return out

    def map(self, kernel: GenericKernel, operands: Sequence[View], itemsize: int, wanted: View | None) -> View:
        """Add a step of a vector kernel. Its result is in `wanted`, if that is contiguous and can hold a vector."""
        dims, lanes = operands[0].dims, kernel.lanes
        size = math.prod(dims)
        out = wanted if wanted and size >= lanes else self.temporary(itemsize, dims)
        row = None
        views = [out]
        for i, x in enumerate(operands, 1):
            if x.is_contiguous:
                may_be_overread = x.block.memory < FIRST_INPUT
                views.append(x if size >= lanes or may_be_overread else self.copied(x))
            elif x.is_uniform:
                views.append(self._widen(x, lanes))
            else:
                row = row or loops_over([out, *operands])[-1]
                if row.trips < lanes or row.strides[i] not in (0, x.itemsize):
                    views.append(self.copied(x))
                else:
                    views.append(x if row.strides[i] else self._widen(x, lanes))
        if row and row.trips >= lanes:
            self._add(kernel, views, loops_over(views))
        else:
            self._add(kernel, views, [Loop(max(size, lanes), [x.itemsize * x.is_contiguous for x in views])])
        return out

    def _widen(self, x: View, lanes: int) -> View:
        """The same elements, each followed by copies of itself that fill a vector."""
        axes = [d for d, stride in enumerate(x.strides) if stride]
        key = x.block, x.offset, lanes, x.dims, x.strides
        if key not in self._widened:
            dims = (*[x.dims[d] for d in axes], lanes)
            if x.block.memory == DATA and not axes:
                start = x.block.offset + x.offset
                wide = View.whole(self._placed(self._data[start : start + x.itemsize] * lanes), x.itemsize, dims)
            else:
                wide, dtype = self.temporary(x.itemsize, dims), bits_type(x)
                repeated = x.strided(dims, [*[x.strides[d] for d in axes], 0])
                self.call(scalar_kernel(COPY, dtype, dtype), wide, repeated)
            self._widened[key] = wide.broadcast(x.dims, axes)
        return self._widened[key]

    def _placed(self, data: bytes | bytearray) -> Block:
        block = Block(DATA, len(self._data))
        self._data += data + bytes(-len(data) % 8)
        return block

    def _add(self, kernel: GenericKernel, views: Sequence[View], loops: list[Loop]) -> None:
        self._steps.append((self.kernels.setdefault(kernel.name, len(self.kernels)), views, loops))
        size = math.prod(views[0].dims)
        self.cost += size * kernel.cost + max(size // loops[-1].trips, 1) * tuning.GENERIC_ROW_COST
        self.arithmetic += size * kernel.arithmetic

    def finish(self, input_count: int, output_count: int) -> tuple[tuple[Array, Array], int]:
        """The program's constants, as `runtime.steps` reads them, and the bytes of its scratch."""
        scratch_bytes = self._place_temporaries()
        words = [len(self._steps), input_count, output_count]
        for kernel, views, loops in self._steps:
            unused = [0] * (ARRAYS - len(views))
            words += kernel, len(loops)
            for view in views:
                words += view.block.memory, view.block.offset + view.offset
            words += unused * 2
            for trips, strides in loops:
                words += trips, *strides, *unused
        return (np.array(words, np.int64), np.frombuffer(self._data + bytes(_OVERREAD), np.uint8)), scratch_bytes

    def _place_temporaries(self) -> int:
        """From the last step to the first, a block takes the place of one of its size that is yet to be written."""
        first_uses: dict[Block, int] = {}
        for number, (_, views, _) in enumerate(self._steps):
            first_uses.setdefault(views[0].block, number)
        free: dict[int, list[int]] = defaultdict(list)
        placed, end = set[Block](), 0
        for number, (_, views, _) in reversed(list(enumerate(self._steps))):
            for block in [view.block for view in views if view.block.memory == SCRATCH]:
                if block not in placed:
                    placed.add(block)
                    if free[block.nbytes]:
                        block.offset = free[block.nbytes].pop()
                    else:
                        block.offset, end = end, end + block.nbytes
            written = views[0].block
            if written.memory == SCRATCH and first_uses[written] == number:
                free[written.nbytes].append(written.offset)
        return end and end + _OVERREAD
