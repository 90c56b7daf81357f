"""Sparse updates: a trip that changes a small part of a large array does work in proportion to that part.

Inside loops, a large value stays lazy while it is a *patch*: a known background but for a few small regions. A small
read of it is computed from small reads of its operands. When all of it is needed and its background is another array,
just the regions are written, in that array's memory.

Before:
    y = f32[900,8] dynamic-update-slice(x, row, i, 0)
    z = f32[900,8] select(p, y, x)
After:
    old = f32[1,8] dynamic-slice(x, i, 0)
    z = f32[900,8] dynamic-update-slice(x, select(p, row, old), i, 0)
"""

from __future__ import annotations

from functools import partial

from hlow.analysis.updates import has_large_arrays
from hlow.ir import Computation, Op, build
from hlow.ir.rewrite import Rebuilder, map_callees
from hlow.passes.sparse_updates.negative_zeros import NegativeZeros


def sparsify_updates(computation: Computation, *, flushes_subnormals: bool = False) -> Computation:
    return _outside_loops(computation, NegativeZeros(lambda _: False, flushes=flushes_subnormals))


def _outside_loops(computation: Computation, zeros: NegativeZeros) -> Computation:
    if not any(node.op in (Op.LOOP, Op.SWITCH) for node in computation.nodes):
        return computation
    new, effects = Rebuilder(computation), []
    for old in computation.nodes:
        node = new.on_new_operands(old)
        # Tiles must not share scratch arrays, or threads could not take them apart.
        if old.op is Op.SWITCH or (old.op is Op.LOOP and old.origin and old.origin.is_over_tiles):
            node = map_callees(node, partial(_outside_loops, zeros=zeros.inside(old)))
        elif old.op is Op.LOOP and has_large_arrays(old):
            from hlow.passes.sparse_updates.loops import outermost_loop  # most programs need not wait for it

            node = outermost_loop(old, node, zeros)
        effects += [node] if old.has_effects else []
        new[old] = node if node.type == old.type else build.tuple_of(build.elements(node)[: len(build.elements(old))])
    return new.finish(effects)
