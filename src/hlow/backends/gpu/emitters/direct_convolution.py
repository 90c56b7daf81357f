"""Direct convolution, for thin ones such as depthwise: a thread sums the taps of a few neighbouring results."""

from __future__ import annotations

from functools import partial

from hlow.analysis.matmuls import Convolution
from hlow.backends.gpu.emitters.loop import over_elements
from hlow.backends.gpu.emitters.strategy import Frame, Job, Strategy
from hlow.codegen.convert import convert
from hlow.codegen.indices import holds, lanes_of, loop_nest
from hlow.indexing import Index, delinearize


def strategy(job: Job, conv: Convolution) -> Strategy:
    return Strategy("direct convolution", [over_elements(job, conv.node.dims, partial(_emit, conv))])


def _emit(conv: Convolution, frame: Frame, offset: Index) -> None:
    k, dtype, at = frame.k, conv.accumulator, delinearize(offset, conv.node.dims)
    total = k.variable(k.constant(0, dtype, lanes_of(offset)))
    with loop_nest(k, [conv.kernel.dims[d] for d in conv.contracting_axes]) as reduced:
        tap, source = conv.term(at, reduced)
        x = k.constant(0, dtype)
        if choice := conv.input_element(source):
            x = k.select(holds(k, choice.bounds), convert(frame.element(conv.input, choice.at), dtype), x)
        total.set(k.multiply_add(x, convert(frame.element(conv.kernel, tap), dtype), total.get()))
    frame.element.assume(conv.node, convert(total.get(), conv.node.dtype))
    frame.store_results(offset, conv.node.shape.size)
