"""The evaluator's tables for the ops that do more than move or combine elements. Constant folding needs none."""

from __future__ import annotations

from collections.abc import Callable

from hlow.decompositions import casts, collectives, custom_calls, layouts, random
from hlow.interpreter import batch_norm, dots, reductions, sorting
from hlow.interpreter.values import Value
from hlow.ir import Node, Op

# Each takes its operands, then its attributes by name. A computation among them arrives as a `Lanewise`.
FUNCTIONS: dict[Op, Callable[..., Value]] = {
    Op.SCATTER: reductions.scatter,
    Op.REDUCE: reductions.reduce,
    Op.REDUCE_WINDOW: reductions.reduce_window,
    Op.SELECT_AND_SCATTER: reductions.select_and_scatter,
    Op.CUMULATIVE: reductions.cumulative,
    Op.SORT: sorting.sort,
    Op.TOPK: sorting.top_k,
    Op.BATCH_NORM_INFERENCE: batch_norm.inference,
    Op.BATCH_NORM_TRAINING: batch_norm.training,
    Op.BATCH_NORM_GRAD: batch_norm.grad,
}

# These take the result's shape too.
SHAPED_FUNCTIONS: dict[Op, Callable[..., Value]] = {
    Op.DOT: dots.dot,
    Op.RAGGED_DOT: dots.ragged_dot,
    Op.CONVOLUTION: dots.convolution,
    Op.FFT: dots.fft,
}

# Ops whose meaning is a graph of other ops. A custom call has one only if it is a library's.
DECOMPOSITIONS: dict[Op, Callable[[Node], Node | None]] = {
    Op.BITCAST: lambda node: layouts.bitcast(node, node.operands[0]),
    Op.STOCHASTIC_CONVERT: casts.stochastic_convert,
    Op.RNG: random.rng,
    Op.RNG_BIT_GENERATOR: random.rng_bit_generator,
    Op.CUSTOM_CALL: custom_calls.decompose,
    **dict.fromkeys(collectives.COLLECTIVES, collectives.alone),
}
