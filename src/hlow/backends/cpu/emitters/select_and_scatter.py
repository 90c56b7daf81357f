"""Select-and-scatter, the gradient of pooling. It is vectorised along an axis that the window does not span."""

from __future__ import annotations

import math

from hlow.backends.cpu.emitters.lines import units
from hlow.backends.cpu.emitters.loops.nest import Nest
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase, Strategy
from hlow.codegen.selection import each_tap, selected_tap
from hlow.indexing import MultiIndex
from hlow.ir import Node
from hlow.ir.attributes import WindowAxis


def strategy(job: Job, node: Node) -> Strategy:
    window, source = node.attrs["window"], node.operands[1]
    # Along these leading axes windows never meet, so threads can share them.
    outer = next((d for d, axis in enumerate(window) if axis != WindowAxis()), max(len(window) - 1, 0))
    count = math.prod(node.dims[:outer])
    last = len(window) - outer - 1
    width = min(node.dims[-1], 2 * job.target.lanes(node.dtype.accumulator)) if window else 1
    windows = Nest(source.dims[outer:], {last: width} if window and window[-1] == WindowAxis() else {})
    elements = Nest(node.dims[outer:], {last: width} if window else {})

    def emit_unit(frame: Frame, leading: MultiIndex) -> None:
        k, (output,) = frame.k, frame.outputs
        initial = frame.element(node.operands[2], ())
        elements.emit(k, None, lambda at: output.store(output.offset_of(leading + at), initial), may_repeat=True)
        windows.emit(k, None, lambda at: _emit_window(frame, node, leading + at), may_repeat=False)

    def emit(frame: Frame) -> None:
        for leading in units(frame, *node.dims[:outer]):
            emit_unit(frame, leading)

    cost = source.shape.size * math.prod(axis.size for axis in window) * 12 / max(windows.widths.values(), default=1)
    return Strategy("select-and-scatter", [Phase(emit, count, cost / count)])


def _emit_window(frame: Frame, node: Node, at: MultiIndex) -> None:
    k, e, (output,) = frame.k, frame.element, frame.outputs
    winner, gradient = selected_tap(e, node, at), e(node.operands[1], at)
    with each_tap(k, node, at) as (tap, tapped):
        old = output[tapped]
        output[tapped] = k.select(winner.eq(tap), e.call(node.attrs["scatter"], [old, gradient])[0], old)
