"""Dots and convolutions, both seen as batched matmuls: [batch, M, K] by [batch, K, N].

`rows` is M, `columns` is N and `depth` is K, which stands for all the contracting dimensions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlow.indexing import ZERO, Index, MultiIndex, delinearize
from hlow.indexing.maps import Choice, undilated
from hlow.ir import Dims, DType, Node, Op
from hlow.ir.attributes import ConvAxes
from hlow.ir.dtypes import F32, F64, S32, S64
from hlow.ir.shapes import other_axes

_TINY_DOT = 1000  # multiplications; under this, setting up tiles costs more than they save
_FEW_AXES = 6
LONG_CONTRACTION = 64  # elements of K; enough to repay adding up a vector's lanes, or transposing the result


def accumulator_of(node: Node) -> DType:
    """The type that a matmul is summed in. Integers wrap, so their signs do not matter; pred counts its trues."""
    if node.dtype.is_float:
        return F64 if F64 in (node.dtype, node.operands[0].dtype) else F32
    return S64 if node.dtype.bits == 64 else S32


class MatMul:
    """`result[batch, row, column]` is the sum over `k` of `left[batch, row, k] * right[batch, column, k]`.

    Each of the four indices is flat, and stands for any number of the instruction's axes.
    """

    batches: int
    rows: int
    columns: int
    depth: int
    row_stride: int  # in the result, if columns are last
    panel_width = 0  # if the right operand is already packed in micro-panels
    is_depth_ragged = False  # whether each batch sums just a part of K, which is found at run time

    def __init__(self, node: Node) -> None:
        self.node = node
        self.accumulator = accumulator_of(node)

    @property
    def usual_rows(self) -> int:
        """How many rows meet one matrix on the right."""
        return self.rows

    @staticmethod
    def of(node: Node) -> MatMul:
        return Convolution(node) if node.op is Op.CONVOLUTION else Dot(node)

    def left(self, batch: Index, row: Index, k: Index) -> MultiIndex:
        raise NotImplementedError

    def right(self, batch: Index, column: Index, k: Index) -> MultiIndex:
        raise NotImplementedError

    def result(self, batch: Index, row: Index, column: Index) -> MultiIndex:
        raise NotImplementedError


class DotOperand:
    """An operand of a dot, and which of its dimensions are batch, contracting and free."""

    def __init__(self, node: Node, batch: Sequence[int], contracting: Sequence[int]) -> None:
        self.node, self.batch, self.contracting = node, tuple(batch), tuple(contracting)
        self.free = other_axes(len(node.dims), batch, contracting)

    def sizes(self, axes: Dims) -> Dims:
        return tuple([self.node.dims[d] for d in axes])

    @property
    def is_contracting_last(self) -> bool:
        """Whether neighbours in memory are terms of the same sum."""
        return minor_axis(self.node.dims) in self.contracting

    def index(self, batch: Index, line: Index, k: Index) -> MultiIndex:
        return _delinearized(self.node.dims, (self.batch, batch), (self.free, line), (self.contracting, k))


class Dot(MatMul):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.lhs, self.rhs = lhs, rhs = [
            DotOperand(x, node.attrs[f"{side}_batch_dims"], node.attrs[f"{side}_contracting_dims"])
            for x, side in zip(node.operands, ("lhs", "rhs"))
        ]
        self.groups = lhs.sizes(lhs.batch), lhs.sizes(lhs.free), rhs.sizes(rhs.free)
        self.batches, self.rows, self.columns = map(math.prod, self.groups)
        self.depth = math.prod(lhs.sizes(lhs.contracting))
        self.row_stride = self.columns
        # Packed, it is [..., panel, K, column within the panel].
        k_axes, free = rhs.contracting, rhs.free
        if k_axes and len(free) > 1 and free[-2] < min(k_axes) <= max(k_axes) < free[-1]:
            self.panel_width = rhs.node.dims[-1]

    def left(self, batch: Index, row: Index, k: Index) -> MultiIndex:
        return self.lhs.index(batch, row, k)

    def right(self, batch: Index, column: Index, k: Index) -> MultiIndex:
        return self.rhs.index(batch, column, k)

    def result(self, batch: Index, row: Index, column: Index) -> MultiIndex:
        return tuple(x for flat, sizes in zip((batch, row, column), self.groups) for x in delinearize(flat, sizes))


def is_better_as_reduction(dot: Dot) -> bool:
    """Whether a GEMM's tiles would be mostly empty, or an element is used too few times for them to pay."""
    if 1 in (dot.rows, dot.columns) or dot.depth < 4:
        return True
    if dot.columns < 4 and (dot.depth < LONG_CONTRACTION or not dot.lhs.is_contracting_last):
        return True
    return dot.rows * dot.columns * dot.depth < _TINY_DOT * (2 if dot.rhs.is_contracting_last else 1)


def is_wanted_transposed(dot: Dot, users: Sequence[Node]) -> bool:
    """Whether the result's only user is a transpose that makes rows the neighbours in memory."""
    if len(users) != 1 or users[0].op is not Op.TRANSPOSE:
        return False
    minor = users[0].attrs["dimensions"][minor_axis(users[0].dims)]
    return dot.rows >= 4 and 0 <= minor - len(dot.lhs.batch) < len(dot.lhs.free)


class Convolution(MatMul):
    """An implicit GEMM: the left operand is the im2col matrix of the input's patches, which is indexed but never made.

    Groups are batches and output points are rows. K follows the kernel's memory, and rows the result's.

    Spatial indices into the input may lie in the padding, or in the holes of a base dilation, which a GEMM never sees.
    """

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.input, self.kernel = node.operands
        self.axes: ConvAxes = node.attrs["dim_labels"]
        self.groups_batch = node.attrs["batch_group_count"] > 1
        self.batches = node.attrs["feature_group_count"] * node.attrs["batch_group_count"]
        self.point_axes = other_axes(len(node.dims), [self.axes.output_feature])
        self.contracting_axes = other_axes(len(node.dims), [self.axes.kernel_output])
        features = node.dims[self.axes.output_feature]
        self.rows, self.columns = node.shape.size // features, features // self.batches
        self.depth = self.kernel.shape.size // features
        self.row_stride = features

    @property
    def is_thin(self) -> bool:
        """Whether too few outputs share their inputs to fill a GEMM's register tile, as in a depthwise one."""
        return self.columns < 4 and (self.batches > 1 or self.kernel.dims[self.axes.kernel_input] < 4)

    @property
    def is_dilated(self) -> bool:
        return any(w.base_dilation > 1 for w in self.node.attrs["window"])

    def input_index(self, output: MultiIndex, tap: MultiIndex, group: Index) -> MultiIndex:
        """What is multiplied by the kernel's element at `tap`, for the result's at `output`."""
        axes = self.axes
        at = {axes.input_batch: output[axes.output_batch], axes.input_feature: tap[axes.kernel_input]}
        grouped = axes.input_batch if self.groups_batch else axes.input_feature
        at[grouped] += group * (self.input.dims[grouped] // self.batches)
        for w, d, o, t in zip(self.node.attrs["window"], axes.input_spatial, axes.output_spatial, axes.kernel_spatial):
            at[d] = output[o] * w.stride + (w.size - 1 - tap[t] if w.reversed else tap[t]) * w.window_dilation - w.low
        return tuple(at[d] for d in range(len(at)))

    def term(self, output: MultiIndex, taps: MultiIndex) -> tuple[MultiIndex, MultiIndex]:
        """The indices in the kernel and the input of one term of a result. `taps` is along `contracting_axes`."""
        axis, feature = self.axes.kernel_output, output[self.axes.output_feature]
        tap = (*taps[:axis], feature, *taps[axis:])
        return tap, self.input_index(output, tap, feature // self.columns)

    def input_element(self, at: MultiIndex) -> Choice | None:
        """What is at such an index: an element of the input if its bounds hold, and otherwise a zero of padding."""
        assert not self.is_dilated
        return undilated(self.input, [(index, 1) for index in at])

    def left(self, batch: Index, row: Index, k: Index) -> MultiIndex:
        return self.input_index(self.result(batch, row, ZERO), self.right(batch, ZERO, k), batch)

    def right(self, batch: Index, column: Index, k: Index) -> MultiIndex:
        feature = batch * self.columns + column
        return _delinearized(self.kernel.dims, (self.contracting_axes, k), ((self.axes.kernel_output,), feature))

    def result(self, batch: Index, row: Index, column: Index) -> MultiIndex:
        feature = batch * self.columns + column
        return _delinearized(self.node.dims, (self.point_axes, row), ((self.axes.output_feature,), feature))


def has_many_axes(node: Node) -> bool:
    """Whether it is like a tensor network's arrays, whose axes are too many and too short to be read in place."""
    return sum(size > 1 for size in node.dims) > _FEW_AXES


def minor_axis(dims: Dims) -> int:
    """The last axis that has more than one element, or -1."""
    return max((d for d, size in enumerate(dims) if size > 1), default=-1)


def _delinearized(dims: Dims, *groups: tuple[Dims, Index]) -> MultiIndex:
    """An index, from a flat index for each group of axes."""
    at: dict[int, Index] = {}
    for axes, flat in groups:
        at.update(zip(axes, delinearize(flat, [dims[d] for d in axes])))
    return tuple([at[d] for d in range(len(dims))])
