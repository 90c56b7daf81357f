"""How a GPU computes each dot and convolution that no library took: as a reduction, or by a generated kernel."""

from __future__ import annotations

from hlow.analysis.matmuls import Convolution, is_wanted_transposed
from hlow.backends.gpu.tuning import DIRECT_CONVOLUTION_MAX_TAPS
from hlow.ir import Computation, Node, Op
from hlow.ir.rewrite import map_callees, rebuild
from hlow.options import Options
from hlow.passes.dots.canonical import dot_of, of_one_kind, unswapped, with_transposes_folded
from hlow.passes.dots.dilations import by_phases
from hlow.passes.dots.strength_reduction import convolution_as_reduction, dot_as_reduction, should_be_reduction


def lower_dots(computation: Computation, options: Options) -> Computation:
    def convolution(conv: Convolution) -> Node:
        is_long_and_thin = conv.is_thin and conv.depth > DIRECT_CONVOLUTION_MAX_TAPS
        return convolution_as_reduction(conv) if is_long_and_thin or options.dot_strategy == "naive" else conv.node

    def lower(old: Node, node: Node) -> Node:
        if old.op is Op.CONVOLUTION:
            return by_phases(Convolution(of_one_kind(node)), convolution)
        if old.op is not Op.DOT:
            return map_callees(node, lambda callee: lower_dots(callee, options)) if old.op.callee_attrs else node
        dot = with_transposes_folded(node)
        if should_be_reduction(dot, options):
            return dot_as_reduction(dot)
        if is_wanted_transposed(dot, computation.users[old]):
            return unswapped(dot_of(dot.rhs, dot.lhs, dot.node).node, dot)
        return dot.node

    return rebuild(computation, lower)
