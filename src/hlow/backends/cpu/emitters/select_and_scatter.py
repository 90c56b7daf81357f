"""Select-and-scatter, the gradient of pooling. Each lane finds the element that a window of its own selects."""

from __future__ import annotations

import math

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.lines import units
from hlow.backends.cpu.emitters.loops.nest import Nest
from hlow.backends.cpu.emitters.loops.vectorisation import even_width
from hlow.backends.cpu.emitters.strategy import Frame, Job, Phase, Strategy
from hlow.codegen.indices import Lane, as_index, counting, lanes_of, value_of
from hlow.codegen.selection import each_tap, selected_tap, tapped
from hlow.indexing import Index, MultiIndex, Var, delinearize
from hlow.ir import Dims, Node
from hlow.ir.attributes import WindowAxis
from hlow.llvm.pointers import Pointer


def strategy(job: Job, node: Node) -> Strategy:
    window, source = node.attrs["window"], node.operands[1]
    # Along these leading axes windows never meet, so threads can share them.
    outer = next((d for d, axis in enumerate(window) if axis != WindowAxis()), max(len(window) - 1, 0))
    count, taps = math.prod(node.dims[:outer]), math.prod(axis.size for axis in window)
    lanes, axis = job.target.lanes(node.dtype.accumulator), _vector_axis(node, outer)
    is_apart = axis is not None and window[axis] == WindowAxis()
    widest = lanes if axis is None or window[axis].stride > 1 else 2 * lanes
    widths = {} if axis is None else {axis - outer: even_width(source.dims[axis], lanes, widest)}
    windows = Nest(source.dims[outer:], widths)
    emit_window = _scatter_by_taps if is_apart and taps <= tuning.POOL_FEW_TAPS else _scatter_by_lanes
    plane = math.prod(node.dims[outer:])
    elements = Nest((plane,), {0: min(plane, 2 * lanes)})

    def emit_unit(frame: Frame, leading: MultiIndex) -> None:
        k, (output,) = frame.k, frame.outputs
        initial, start = frame.element(node.operands[2], ()), output.offset_of([*leading, *[0] * len(window[outer:])])
        elements.emit(k, None, lambda at: output.store(start + at[0], initial), may_repeat=True)
        windows.emit(k, None, lambda at: emit_window(frame, node, leading + at), may_repeat=False)

    def emit(frame: Frame) -> None:
        for leading in units(frame, *node.dims[:outer]):
            emit_unit(frame, leading)

    cost = source.shape.size * (taps * 12 / max(widths.values(), default=1) + 4)
    return Strategy("select-and-scatter", [Phase(emit, count, cost / count)])


def _vector_axis(node: Node, first: int) -> int | None:
    """The last that has a few windows. They stay in order, so the window must not span a longer one after it."""
    counts: Dims = node.operands[1].dims
    longest = None
    for d in reversed(range(first, len(counts))):
        if counts[d] > (1 if longest is None else counts[longest]):
            longest = d
        if counts[d] >= 4 or (counts[d] > 1 and node.attrs["window"][d] != WindowAxis()):
            break
    return longest


def _scatter_by_taps(frame: Frame, node: Node, at: MultiIndex) -> None:
    """Go through the window again, a vector at a time. No two lanes may meet."""
    k, e, (output,) = frame.k, frame.element, frame.outputs
    winner, gradient = selected_tap(e, node, at), e(node.operands[1], at)
    with each_tap(k, node, at) as (tap, place, _):
        old = output[place]
        output[place] = k.select(winner.eq(tap), e.call(node.attrs["scatter"], [old, gradient])[0], old)


def _scatter_by_lanes(frame: Frame, node: Node, at: MultiIndex) -> None:
    """Update only the selected elements, one after another."""
    k, e, (output,), lanes = frame.k, frame.element, frame.outputs, lanes_of(*at)
    sizes = [axis.size for axis in node.attrs["window"]]
    vectors = selected_tap(e, node, at), e(node.operands[1], at)
    spilled = [Pointer.stack(k, lanes * x.dtype.itemsize) for x in vectors]
    for slot, vector in zip(spilled, vectors):
        slot.store(vector.splat(lanes))
    with counting(k, 0, lanes) as i:
        winner, gradient = (slot.at(value_of(k, i), x.dtype).load(x.dtype) for slot, x in zip(spilled, vectors))
        own: dict[Var, Index] = {var: i for index in at for var in index.variables if isinstance(var, Lane)}
        with k.when(winner >= 0):
            tap = delinearize(as_index(winner, 0, math.prod(sizes) - 1), sizes)
            place = tuple(x.unclamped() for x in tapped(node, tuple(x.substitute(own) for x in at), tap).at)
            output[place] = e.call(node.attrs["scatter"], [output[place], gradient])[0]
