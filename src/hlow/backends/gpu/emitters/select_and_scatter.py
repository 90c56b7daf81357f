"""Select-and-scatter, with no atomics: each window selects, and each result gathers from the windows that chose it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hlow.backends.gpu.emitters.loop import over_elements
from hlow.backends.gpu.emitters.strategy import Frame, Job, Strategy
from hlow.codegen.indices import counting, holds, lanes_of, value_of
from hlow.codegen.selection import selected_tap
from hlow.indexing import Index, delinearize, linearize, maps
from hlow.indexing.rounding import ceil_div
from hlow.ir import Node, Op, Shape, build
from hlow.ir.attributes import WindowAxis
from hlow.ir.dtypes import S32


def strategy(job: Job, hero: Node) -> Strategy:
    """Scratch holds each window's choice; and the source, if that is computed, since several results read it."""
    source, window = hero.operands[1], hero.attrs["window"]
    lanes = hero.dims[-1] if window and window[-1] == WindowAxis() else 1  # only along an axis that no window spans
    select = over_elements(job, source.dims, partial(_select, hero), lanes)
    gather = over_elements(job, hero.dims, partial(_gather, hero), lanes)
    scratch = [source.shape.with_dtype(S32)]
    if source.op is not Op.PARAMETER:
        scratch.append(source.shape)
    return Strategy("select-and-scatter", [select, gather], scratch)


def _select(hero: Node, frame: Frame, offset: Index) -> None:
    source, (chosen, *sources) = hero.operands[1], frame.scratch
    window = delinearize(offset, source.dims)
    for array in sources:
        array[window] = frame.element(source, window)
    chosen[window] = selected_tap(frame.element, hero, window)


def _gather(hero: Node, frame: Frame, offset: Index) -> None:
    """Combine, in their order, the sources of the windows that selected one element."""
    k, e = frame.k, frame.element
    _, source, initial = hero.operands
    chosen, *sources = frame.scratch
    window: Sequence[WindowAxis] = hero.attrs["window"]
    taps = build.parameter(0, Shape(S32, maps.reduced_sizes(hero)))
    near = Shape(S32, [ceil_div((w.size - 1) * w.window_dilation + 1, w.stride) for w in window])  # that reach it
    padded = [i * w.base_dilation + w.low for i, w in zip(delinearize(offset, hero.dims), window)]
    first = [i // w.stride - (n - 1) for i, w, n in zip(padded, window, near.dims)]
    total = k.variable(e(initial, ()).splat(lanes_of(offset)))
    with counting(k, 0, near.size) as number:
        windows = [start + i for start, i in zip(first, delinearize(number, near.dims))]
        covering = maps.undilated(source, [(i, 1) for i in windows])
        tap = maps.undilated(taps, [(p - i * w.stride, w.window_dilation) for p, i, w in zip(padded, windows, window)])
        if covering and tap:
            with k.when(holds(k, covering.bounds + tap.bounds)):
                is_chosen = chosen[covering.at].eq(value_of(k, linearize(tap.at, taps.dims), S32))
                old = total.get()
                update = sources[0][covering.at] if sources else e(source, covering.at)
                total.set(k.select(is_chosen, e.call(hero.attrs["scatter"], [old, update])[0], old))
    frame.outputs[0].store(offset, total.get())
