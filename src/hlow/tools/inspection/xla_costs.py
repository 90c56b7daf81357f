"""A program's costs, with the keys and conventions of XLA's HloCostAnalysis.

Every elementwise op is a FLOP, whatever its type, except that transcendental functions are counted apart. A loop's body
counts once, a conditional as its costliest branch, and a custom call or a factorisation as nothing.
"""

from __future__ import annotations

import math
from collections import Counter

from hlow.buffers.thunks import Call, Copy, Fill, Launch, Plan, slices_of, walk
from hlow.ir import Module, Node, Op
from hlow.ir.attributes import WindowAxis
from hlow.passes.normalise import normalise
from hlow.tools.inspection.cost_analysis import bytes_of

_TRANSCENDENTAL = {Op.SQRT, Op.RSQRT, Op.CBRT, Op.POWER, Op.LOGISTIC, Op.ERF}
_TRANSCENDENTAL |= {Op.EXPONENTIAL, Op.EXPONENTIAL_MINUS_ONE, Op.LOG, Op.LOG_PLUS_ONE}
_TRANSCENDENTAL |= {Op.SINE, Op.COSINE, Op.TAN, Op.ASIN, Op.ACOS, Op.ATAN2}
_TRANSCENDENTAL |= {Op.SINH, Op.COSH, Op.TANH, Op.ASINH, Op.ACOSH, Op.ATANH}
_MOVE_NOTHING = {Op.PARAMETER, Op.CONSTANT, Op.TUPLE, Op.GET_TUPLE_ELEMENT, Op.OPT_BARRIER, Op.LOOP, Op.SWITCH}
_BYTES = "bytes accessed"

Costs = Counter[str]


def costs_of(module: Module, plan: Plan | None = None) -> dict[str, float]:
    """With a `plan`, the bytes are those that its kernels access, and not each instruction's."""
    known: dict[int, Costs] = {}
    for computation in normalise(module.entry).call_graph():
        costs = known[id(computation)] = Counter()
        for node in computation.nodes:
            costs.update(_costs_at(node, [known[id(x)] for x in node.callees] if node.op.callee_attrs else []))
    if plan:
        leaves = [thunk for thunk in walk(plan.thunks) if isinstance(thunk, Launch | Copy | Fill | Call)]
        costs[_BYTES] = sum(
            bytes_of(x) if isinstance(x, Launch) else sum(y.nbytes for y in slices_of(x)) for x in leaves
        )
    return {key: float(count) for key, count in costs.items() if count}


def _costs_at(node: Node, callees: list[Costs]) -> Costs:
    costs: Costs = Counter()
    if node.op is Op.SWITCH:
        for branch in callees:
            costs |= branch
    elif node.op is Op.LOOP:
        costs = sum(callees, costs)
    elif node.op.elementwise:
        costs["transcendentals" if node.op in _TRANSCENDENTAL else "flops"] = node.shape.size
    elif node.op is Op.SORT:
        size = node.operands[0].shape.size
        costs["flops"] = size * (size - 1).bit_length()
    elif callees:
        for callee, count in zip(callees, _applications(node)):
            costs.update({key: each * count for key, each in callee.items() if key != _BYTES})
    else:
        costs["flops"] = _flops_at(node)
    if node.op not in _MOVE_NOTHING:
        costs[_BYTES] = _bytes_at(node)
    return costs


def _applications(node: Node) -> list[int]:
    """How often each of its computations is applied."""
    size, window = next(node.type.leaves()).size, math.prod(axis.size for axis in node.attrs.get("window", ()))
    if node.op is Op.REDUCE:
        return [max(node.operands[0].shape.size - size, 0)]
    if node.op is Op.REDUCE_WINDOW:
        return [size * (window - 1)]
    if node.op is Op.SELECT_AND_SCATTER:
        return [node.operands[1].shape.size * (window - 1), node.operands[1].shape.size]
    return [node.operands[-1].shape.size if node.op is Op.SCATTER else size]


def _flops_at(node: Node) -> int:
    if node.op in (Op.DOT, Op.RAGGED_DOT):
        return 2 * node.shape.size * math.prod(node.operands[0].dims[d] for d in node.attrs["lhs_contracting_dims"])
    if node.op is Op.CONVOLUTION:
        (x, kernel), axes = node.operands, node.attrs["dim_labels"]
        lengths = [x.dims[d] for d in axes.input_spatial]
        channels = node.dims[axes.output_batch] * node.dims[axes.output_feature] * kernel.dims[axes.kernel_input]
        return int(2 * channels * math.prod(map(_taps, node.attrs["window"], lengths)))
    if node.op is Op.FFT:
        return 8 * node.operands[0].shape.size * math.prod(max(n.bit_length() - 1, 0) for n in node.attrs["fft_length"])
    return 0


def _taps(axis: WindowAxis, length: int) -> int:
    """The products along one axis of a convolution that involve no padding."""
    elements = range(0, length * axis.base_dilation, axis.base_dilation)
    starts = range(-axis.low, axis.positions(length) * axis.stride - axis.low, axis.stride)
    return sum(start + i * axis.window_dilation in elements for start in starts for i in range(axis.size))


def _bytes_at(node: Node) -> int:
    """Of a sliced or updated array, only that part counts."""
    written = sum(leaf.nbytes for leaf in node.type.leaves())
    read = [leaf.nbytes for x in node.operands for leaf in x.type.leaves()]
    if node.op in (Op.SLICE, Op.DYNAMIC_SLICE, Op.GATHER):
        read[0] = written
    elif node.op is Op.DYNAMIC_UPDATE_SLICE:
        read[0], written = 0, read[1]
    elif node.op is Op.SCATTER:
        count = len(read) // 2
        read[:count], written = read[-count:], sum(read[-count:])
    return written + sum(read)
