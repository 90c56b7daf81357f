"""The first half of select-and-scatter: which element of a window is selected."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.codegen.elemental import Elemental
from hlow.codegen.indices import holds, lanes_of, loop_nest, value_of
from hlow.indexing import ZERO, MultiIndex, linearize, maps
from hlow.ir import Node
from hlow.ir.dtypes import S32
from hlow.llvm.builder import Kernel
from hlow.llvm.values import Value


def selected_tap(e: Elemental, node: Node, window: MultiIndex) -> Value:
    """The number, within a window, of the element that it selects; -1 if it covers only padding."""
    k, operand, lanes = e.k, node.operands[0], lanes_of(*window)
    best = k.variable(k.constant(0, operand.dtype, lanes))
    chosen = k.variable(k.constant(-1, S32, lanes))
    with each_tap(k, node, window) as (tap, at, masks):
        value, so_far = e(operand, at), chosen.get()
        stays = (so_far >= 0) & e.call(node.attrs["select"], [best.get(), value])[0]
        if masks:
            stays |= ~holds(k, masks)
        best.set(k.select(stays, best.get(), value))
        chosen.set(k.select(stays, so_far, tap))
    return chosen.get()


def tapped(node: Node, window: MultiIndex, tap: MultiIndex) -> maps.Choice:
    """An element of a window. Its bounds fail if it is padding."""
    nowhere = maps.Choice(node.operands[0], (ZERO,) * len(window), (maps.Bound(ZERO, 1, 1),))
    return maps.reduced(node, window, tap) or nowhere


@contextmanager
def each_tap(k: Kernel, node: Node, window: MultiIndex) -> Iterator[tuple[Value, MultiIndex, list[maps.Bound]]]:
    """Loop over a window's elements: each one's number, and its index in the operand.

    Padding is skipped, unless the lanes may differ in that: the bounds that tell are then given too.
    """
    sizes = maps.reduced_sizes(node)
    with loop_nest(k, sizes) as tap:
        _, at, bounds = tapped(node, window, tap)
        masks = [bound for bound in bounds if lanes_of(bound.value) > 1]
        with k.when(holds(k, [bound for bound in bounds if bound not in masks])):
            yield value_of(k, linearize(tap, sizes), S32), at, masks
