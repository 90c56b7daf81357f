"""How the CPU computes each dot and convolution: as a reduction, or as a GEMM whose operands may be packed ahead."""

from __future__ import annotations

import math

from hlow.analysis.dot_fusion import has_short_side
from hlow.analysis.heroes import SHORT_REDUCTION
from hlow.analysis.matmuls import LONG_CONTRACTION, Convolution, Dot, DotOperand, has_many_axes, is_wanted_transposed
from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.gemm.tiles import choose_tile
from hlow.backends.cpu.passes.convolution_layouts import for_kernels
from hlow.ir import Computation, Node, Op, build
from hlow.ir.records import dataclass
from hlow.ir.rewrite import map_callees, rebuild
from hlow.llvm.target import Target
from hlow.options import Options
from hlow.passes.dots.canonical import (
    as_matrices,
    dot_of,
    is_interleaved,
    of_one_kind,
    unswapped,
    with_transposes_folded,
)
from hlow.passes.dots.dilations import by_phases
from hlow.passes.dots.strength_reduction import convolution_as_reduction, dot_as_reduction, should_be_reduction


def lower_dots(computation: Computation, target: Target, options: Options) -> Computation:
    """An operand that is constant or loop-invariant is packed by ordinary ops, which later passes fold or hoist."""
    return _DotLowering(target, options).computation(computation, len(computation.parameters))


@dataclass(frozen=True)
class _DotLowering:
    target: Target
    options: Options

    def computation(self, within: Computation, varying: int) -> Computation:
        """Parameters past the first `varying` are the same from one run to the next."""
        if within.ops.isdisjoint((Op.DOT, Op.CONVOLUTION)):
            return within
        changing = set(within.parameters[:varying])
        is_naive = self.options.dot_strategy == "naive"

        def lower(old: Node, node: Node) -> Node:
            if not changing.isdisjoint(old.operands) or old.has_effects:
                changing.add(old)
            if old.op is Op.DOT:
                is_invariant = [x not in changing and old in changing for x in old.operands]
                return self.dot(with_transposes_folded(node), is_invariant, within.users[old])
            if old.op is Op.CONVOLUTION:
                conv = Convolution(of_one_kind(node))
                return by_phases(conv, convolution_as_reduction) if is_naive else for_kernels(conv)
            return self.callees(node) if old.op.callee_attrs else node

        return rebuild(within, lower)

    def callees(self, node: Node) -> Node:
        state = len(node.attrs["body"].results) if node.op is Op.LOOP else None
        return map_callees(node, lambda callee: self.computation(callee, len(callee.parameters[:state])))

    def dot(self, dot: Dot, is_invariant: list[bool], users: list[Node]) -> Node:
        if should_be_reduction(dot, self.options):
            return dot_as_reduction(dot, depth_first=_has_short_invariant_rows(dot, *is_invariant))
        if is_interleaved(dot.lhs) or is_interleaved(dot.rhs) or has_many_axes(dot.node):
            return build.reshape(self.prepacked(as_matrices(dot), *is_invariant), dot.node.dims)
        if is_wanted_transposed(dot, users) or (not is_invariant[1] and _is_short_and_wide(dot)):
            return unswapped(self.prepacked(dot_of(dot.rhs, dot.lhs, dot.node), *is_invariant[::-1]), dot)
        return self.prepacked(dot, *is_invariant)

    def prepacked(self, dot: Dot, is_lhs_invariant: bool, is_rhs_invariant: bool) -> Node:
        if self.options.dot_strategy == "blas":
            return dot.node
        lhs, rhs = dot.lhs, dot.rhs
        if is_lhs_invariant and not lhs.is_contracting_last:
            lhs = _with_contracting_last(lhs)
        is_attention = _makes_scores(dot) or _takes_scores(dot)
        if (is_rhs_invariant or is_attention) and 2 * dot.columns > self.target.lanes(dot.accumulator):
            width = choose_tile(dot, self.target, self.options).columns
            may_pad = (is_rhs_invariant and dot.rows <= tuning.PREPACK_MOST_PADDED_ROWS) or _makes_scores(dot)
            rhs = _in_panels(rhs, width) if may_pad or dot.columns % width == 0 else _with_columns_last(rhs)
        return _cropped(dot_of(lhs, rhs, dot.node), dot)


def _has_short_invariant_rows(dot: Dot, is_lhs_invariant: bool, is_rhs_invariant: bool) -> bool:
    """Whether a matrix that multiplies a vector is worth laying out ahead, so that the lanes go across its rows."""
    is_invariant = is_lhs_invariant if dot.columns == 1 else is_rhs_invariant and dot.rows == 1
    return is_invariant and dot.depth <= SHORT_REDUCTION and dot.rows * dot.columns >= max(dot.depth, 8)


def _is_short_and_wide(dot: Dot) -> bool:
    """Whether transposing the right operand to pack it would cost as much as the GEMM itself."""
    is_wide = dot.rows <= tuning.SWAP_MOST_ROWS and dot.columns >= 8 * dot.rows
    return is_wide and dot.rhs.is_contracting_last and dot.depth >= LONG_CONTRACTION


def _makes_scores(dot: Dot) -> bool:
    """Whether the result dwarfs the operands, as attention's scores do, and needs a transpose to be made by rows."""
    is_large = min(dot.rows, dot.columns) >= 3 * dot.depth and has_short_side(dot)
    return is_large and dot.lhs.is_contracting_last and dot.rhs.is_contracting_last


def _takes_scores(dot: Dot) -> bool:
    """Whether the left operand dwarfs the other and the result. Its rows come a few at a time, in a row pipeline."""
    is_large = min(dot.rows, dot.depth) >= max(3 * dot.columns, tuning.PREPACK_LEAST_SCORES)
    return is_large and dot.batches > 1 and has_short_side(dot) and dot.lhs.is_contracting_last


def _with_contracting_last(operand: DotOperand) -> DotOperand:
    """The layout in which a left operand is read in place."""
    node = build.transpose(operand.node, operand.batch + operand.free + operand.contracting)
    return DotOperand(node, range(len(operand.batch)), range(len(operand.batch + operand.free), len(node.dims)))


def _with_columns_last(operand: DotOperand) -> DotOperand:
    """A layout in which a right operand is read in place: [batch..., K..., column]."""
    ordered = build.transpose(operand.node, operand.batch + operand.contracting + operand.free)
    first, last = len(operand.batch), len(operand.batch + operand.contracting)
    flat = build.reshape(ordered, (*ordered.dims[:last], math.prod(ordered.dims[last:])))
    return DotOperand(flat, range(first), range(first, last))


def _in_panels(operand: DotOperand, width: int) -> DotOperand:
    """A right operand packed in micro-panels: [batch..., panel, K..., column in the panel]. Zeros fill the last."""
    flat = _with_columns_last(operand).node
    (*outer, columns), first = flat.dims, len(operand.batch)
    padded = build.pad(flat, 0, [(0, 0)] * len(outer) + [(0, -columns % width)])
    split = build.reshape(padded, (*outer, padded.dims[-1] // width, width))
    node = build.transpose(split, [*range(first), len(outer), *range(first, len(outer)), len(outer) + 1])
    return DotOperand(node, range(first), range(first + 1, len(outer) + 1))


def _cropped(wider: Dot, dot: Dot) -> Node:
    """The result of a dot, from that of one whose columns have another shape and perhaps some padding."""
    flat = build.reshape(wider.node, (*dot.groups[0], *dot.groups[1], wider.columns))
    return build.reshape(build.slice_along(flat, len(flat.dims) - 1, 0, dot.columns), dot.node.dims)
