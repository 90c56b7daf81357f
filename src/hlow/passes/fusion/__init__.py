"""Fusion: decide which values are stored, and which kernel makes each.

Afterwards every instruction that computes is inside a FUSION whose root is a flat tuple. Outside remain parameters,
constants, reshapes (which are free), control flow and calls. A FUSION with `rows` is a pipeline: see `pipelines`.
"""

from __future__ import annotations

from hlow.ir import Computation
from hlow.llvm.target import Target
from hlow.passes.fusion.assemble import assemble
from hlow.passes.fusion.grouping import group
from hlow.passes.fusion.pipelines import form_pipelines
from hlow.passes.fusion.siblings import merge_sibling_reductions


def fuse(computation: Computation, target: Target) -> Computation:
    computation = merge_sibling_reductions(computation)
    fused = assemble(computation, group(computation, target), lambda callee: fuse(callee, target))
    return form_pipelines(fused, target)
