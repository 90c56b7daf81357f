"""Fusion: decide which values are stored, and which kernel makes each.

Afterwards every instruction that computes is inside a FUSION whose root is a flat tuple. Outside remain parameters,
constants, reshapes (which are free), control flow and calls.
"""

from __future__ import annotations

from hlow.ir import Computation, Op
from hlow.ir.rewrite import map_callees
from hlow.ir.subgraphs import replace_uses
from hlow.passes.fusion.assemble import fusions_for
from hlow.passes.fusion.instruction_fusion import FusionPolicy, group
from hlow.passes.fusion.row_pipelines import form_pipelines
from hlow.passes.fusion.sibling_reductions import merge_sibling_reductions


def fuse(computation: Computation, policy: FusionPolicy) -> Computation:
    computation = merge_sibling_reductions(computation)
    fused = fusions_for(computation, group(computation, policy))
    for node in computation.nodes:
        if node.op in (Op.LOOP, Op.SWITCH):
            fused[node] = map_callees(node, lambda callee: fuse(callee, policy))
    return form_pipelines(replace_uses(computation, fused), policy)
