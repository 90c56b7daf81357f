"""The pass that decides how each dot and convolution is computed."""

from __future__ import annotations

from dataclasses import dataclass

from hlow.analysis.dot_fusion import has_short_side
from hlow.analysis.matmuls import Convolution, Dot
from hlow.backends.cpu.emitters.gemm.tiles import choose_tile
from hlow.ir import Computation, Node, Op, build
from hlow.ir.rewrite import map_callees, rebuild
from hlow.llvm.target import Target
from hlow.options import Options
from hlow.passes.dots import convolutions, matrices
from hlow.passes.dots.dilations import by_phases

_FEW_ROWS = 64
_FEW_TAPS = 256  # that one GPU thread sums; a longer sum is better as a reduction


def lower_dots(computation: Computation, target: Target, options: Options) -> Computation:
    """Turn thin and tiny products into loops, and give the others the layouts that their kernels prefer.

    Before:
        y = f32[64] dot(a, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    After:
        b = f32[64,8] broadcast(x), dimensions={1}
        p = f32[64,8] multiply(a, b)
        y = f32[64] reduce(p, zero), dimensions={1}, to_apply=add

    An operand that is constant, or invariant in a loop, is laid out by ordinary instructions, which later passes
    fold or hoist.
    """
    return _Lowering(target, options).computation(computation, len(computation.parameters))


@dataclass(frozen=True)
class _Lowering:
    target: Target
    options: Options

    def computation(self, within: Computation, varying: int) -> Computation:
        """Parameters past the first `varying` are the same from one run to the next."""
        changing = set(within.parameters[:varying])

        def lower(old: Node, node: Node) -> Node:
            if old.has_effects or not changing.isdisjoint(old.operands):
                changing.add(old)
            if old.op is Op.DOT:
                fixed = [x not in changing and old in changing for x in old.operands]
                return self.dot(Dot(_of_one_kind(node)), fixed, within.users[old])
            if old.op is Op.CONVOLUTION:
                return by_phases(Convolution(_of_one_kind(node)), self.convolution)
            return self.callees(node) if old.op.callee_attrs else node

        return rebuild(within, lower)

    def callees(self, node: Node) -> Node:
        state = len(node.attrs["body"].results) if node.op is Op.LOOP else None
        return map_callees(node, lambda callee: self.computation(callee, len(callee.parameters[:state])))

    def convolution(self, conv: Convolution) -> Node:
        if self.options.dot_strategy == "naive" or (self.target.is_gpu and conv.is_thin and conv.depth > _FEW_TAPS):
            return convolutions.as_loops(conv)
        return conv.node if self.target.is_gpu else convolutions.for_kernels(conv)

    def dot(self, dot: Dot, fixed: list[bool], users: list[Node]) -> Node:
        is_free = self.options.dot_strategy == "auto" or dot.depth == 1
        dot = matrices.dot_of(matrices.untransposed(dot.lhs), matrices.untransposed(dot.rhs), dot.node)
        if self.options.dot_strategy == "naive" or (is_free and matrices.is_better_as_loops(dot)):
            return matrices.as_loops(dot)
        is_transposed = len(users) == 1 and users[0].op is Op.TRANSPOSE and matrices.makes_rows_last(users[0], dot)
        if is_transposed or (not fixed[1] and not self.target.is_gpu and matrices.is_short_and_wide(dot)):
            return matrices.unswapped(self.laid_out(matrices.dot_of(dot.rhs, dot.lhs, dot.node), fixed[::-1]), dot)
        return self.laid_out(dot, fixed)

    def laid_out(self, dot: Dot, fixed: list[bool]) -> Node:
        if self.target.is_gpu or self.options.dot_strategy == "blas":
            return dot.node
        lhs, rhs = dot.lhs, dot.rhs
        if fixed[0] and not lhs.is_summed_last:
            lhs = matrices.with_steps_last(lhs)
        if (fixed[1] or _makes_scores(dot)) and 2 * dot.columns > self.target.lanes(dot.accumulator):
            width = choose_tile(dot, self.target, self.options).columns
            # Cropping a padded result keeps its epilogue from fusing, which matters more the more rows there are.
            may_pad = fixed[1] and dot.rows <= _FEW_ROWS
            fills = may_pad or dot.columns % width == 0
            rhs = matrices.in_panels(rhs, width) if fills else matrices.with_columns_last(rhs)
        return matrices.cropped(matrices.dot_of(lhs, rhs, dot.node), dot)


def _makes_scores(dot: Dot) -> bool:
    """Whether the result dwarfs the factors, as attention's scores do, and needs a transpose to be made by rows."""
    is_large = min(dot.rows, dot.columns) >= 3 * dot.depth and has_short_side(dot)
    return is_large and dot.lhs.is_summed_last and dot.rhs.is_summed_last


def _of_one_kind(node: Node) -> Node:
    """With operands converted to the result's type, unless both are floats or both are integers."""
    given, wanted = node.operands[0].dtype, node.dtype
    if (given.is_float, given.is_integer) == (wanted.is_float, wanted.is_integer):
        return node
    return node.with_operands([build.convert(x, wanted) for x in node.operands])
