"""Rules for ops that combine or order elements, and so must not see padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hlow.analysis.matmuls import Convolution
from hlow.analysis.reducers import sole_op
from hlow.errors import UnsupportedError
from hlow.ir import Computation, DType, Node, Op, build, make
from hlow.ir.attributes import WindowAxis
from hlow.ir.shapes import other_axes
from hlow.passes.dots.dilations import with_padding_multiplied
from hlow.passes.dynamic_shapes.padded import Faults, Padded, Sizes, is_real, masked, rebuilt, refuse_dynamic


def _alike(node: Node, faults: Faults, arrays: Sequence[Padded]) -> Padded:
    return Padded(arrays[0].array, faults.agreed(node, *[x.sizes for x in arrays]))


def _results(node: Node, operands: Sequence[Node], sizes: Sizes) -> list[Padded]:
    return [Padded(each, sizes) for each in build.elements(rebuilt(node, operands))]


def _identity_of(reducer: Computation) -> Any:
    return (op := sole_op(reducer)) and build.identity_of(op, reducer.root.dtype)


def reduce(node: Node, faults: Faults, *operands: Padded) -> list[Padded]:
    count, axes, reducer = len(operands) // 2, node.attrs["dimensions"], node.attrs["to_apply"]
    x, initial = _alike(node, faults, operands[:count]), [each.array for each in operands[count:]]
    # An initial value need not be neutral, so a true identity is better where one is known.
    identity = _identity_of(reducer)
    fills = initial if identity is None else [identity]
    inputs = [masked(each.array, x.only(axes), fill) for each, fill in zip(operands, fills)]
    kept = other_axes(x.array.shape.rank, axes)
    return _results(node, inputs + initial, x.renumbered(zip(kept, range(len(kept)))))


def _positions(window: WindowAxis, length: Node) -> Node:
    """`WindowAxis.positions`, at run time."""
    padded = ((length - 1) * window.base_dilation + 1).apply(Op.MAXIMUM, 0) + (window.low + window.high)
    extent = window.size and (window.size - 1) * window.window_dilation + 1
    return build.select((padded > 0) & (padded >= extent), (padded - extent) / window.stride + 1, 0)


def _window_sizes(node: Node, x: Padded) -> dict[int, Node]:
    return {axis: _positions(node.attrs["window"][axis], size) for axis, size in x.sizes.items()}


def reduce_window(node: Node, faults: Faults, *operands: Padded) -> list[Padded]:
    count = len(operands) // 2
    x, initial = _alike(node, faults, operands[:count]), [each.array for each in operands[count:]]
    inputs = [masked(each.array, x.sizes, fill) for each, fill in zip(operands, initial)]
    return _results(node, inputs + initial, _window_sizes(node, x))


def _extreme(dtype: DType, *, lowest: bool) -> Any:
    if not dtype.is_float:
        return dtype.min if lowest else dtype.max
    largest = np.inf if np.isinf(np.array(np.inf).astype(dtype.numpy)) else float(dtype.finfo.max)
    return -largest if lowest else largest


def select_and_scatter(node: Node, faults: Faults, x: Padded, source: Padded, initial: Padded) -> Padded:
    select, array = node.attrs["select"], x.array
    if mixed := x.only(d for d, w in enumerate(node.attrs["window"]) if w.size > 1):
        direction = select.root.attrs.get("direction")
        if select.root.operands != select.parameters or direction not in ("GE", "GT", "LE", "LT"):
            raise UnsupportedError("over a dynamic axis, select-and-scatter must select by one comparison", node.span)
        array = masked(array, mixed, _extreme(array.dtype, lowest=direction in ("GE", "GT")))
    identity = _identity_of(node.attrs["scatter"])
    sizes = faults.agreed(node, _window_sizes(node, x), source.sizes)
    values = masked(source.array, sizes, initial.array if identity is None else identity)
    return Padded(rebuilt(node, [array, values, initial.array]), x.sizes)


def sort(node: Node, faults: Faults, *operands: Padded) -> list[Padded]:
    """Sort by whether an element is real first, so that the padding stays last."""
    x, arrays = _alike(node, faults, operands), [each.array for each in operands]
    if not (sorted_sizes := x.only(node.attrs["dimensions"])):
        return _results(node, arrays, x.sizes)
    arrays.append(is_real(x.array.dims, sorted_sizes))

    def precedes(*scalars: Node) -> Node:
        return scalars[-2] & (~scalars[-1] | build.inline(node.attrs["to_apply"], scalars[:-2]))

    comparator = build.trace("precedes", [each.shape.with_dims(()) for each in arrays for _ in range(2)], precedes)
    results = build.elements(make(Op.SORT, *arrays, origin=node.origin, **{**node.attrs, "to_apply": comparator}))
    return [Padded(each, x.sizes) for each in results[:-1]]


def top_k(node: Node, faults: Faults, x: Padded) -> list[Padded]:
    dtype, last, largest = x.array.dtype, x.array.shape.rank - 1, node.attrs["largest"]
    fill = _extreme(dtype, lowest=largest)
    if dtype.is_float and dtype.bits >= 16:  # in the total order, a NaN lies beyond each infinity
        bits = DType.integer(dtype.bits, signed=True)
        fill = build.reinterpret(build.constant(-1 if largest else bits.max, bits), dtype)
    kept = {axis: size.apply(Op.MINIMUM, node.attrs["k"]) for axis, size in x.only([last]).items()}
    return _results(node, [masked(x.array, x.only([last]), fill)], {**x.sizes, **kept})


def dot(node: Node, faults: Faults, x: Padded, y: Padded) -> Padded:
    sides = [(x, node.attrs["lhs_batch_dims"], node.attrs["lhs_contracting_dims"])]
    sides += [(y, node.attrs["rhs_batch_dims"], node.attrs["rhs_contracting_dims"])]
    sizes = faults.agreed(node, *[each.renumbered(zip(batch, range(len(batch)))) for each, batch, _ in sides])
    lengths = faults.agreed(node, *[each.renumbered(zip(axes, range(len(axes)))) for each, _, axes in sides])
    operands, first_free = [], len(node.attrs["lhs_batch_dims"])
    for each, batch, contracting in sides:
        # Both sides are masked, since zero times an infinity in the other's padding is NaN.
        operands.append(masked(each.array, {contracting[i]: size for i, size in lengths.items()}, 0))
        free = other_axes(each.array.shape.rank, batch, contracting)
        sizes |= each.renumbered(zip(free, range(first_free, node.shape.rank)))
        first_free += len(free)
    return Padded(rebuilt(node, operands), sizes)


def convolution(node: Node, faults: Faults, x: Padded, kernel: Padded) -> Padded:
    axes, window = node.attrs["dim_labels"], node.attrs["window"]
    if node.attrs["feature_group_count"] * node.attrs["batch_group_count"] > 1:
        refuse_dynamic(node, x, [axes.input_feature])
        if node.attrs["batch_group_count"] > 1:
            refuse_dynamic(node, x, [axes.input_batch])
        refuse_dynamic(node, kernel, [axes.kernel_input, axes.kernel_output])
    refuse_dynamic(node, kernel, axes.kernel_spatial)
    contracting = axes.input_feature, axes.kernel_input
    features = faults.agreed(node, x.only(contracting[:1]), kernel.renumbered([contracting[::-1]]))
    image = masked(x.array, x.only(axes.input_spatial) | features, 0)
    weights = masked(kernel.array, Padded(image, features).renumbered([contracting]), 0)
    sizes = x.renumbered([(axes.input_batch, axes.output_batch)])
    sizes |= kernel.renumbered([(axes.kernel_output, axes.output_feature)])
    for along, axis, out in zip(window, axes.input_spatial, axes.output_spatial):
        if axis in x.sizes:
            sizes[out] = _positions(along, x.sizes[axis])
    result = rebuilt(node, [image, weights])
    if x.sizes and result.shape.size and weights.shape.size and (conv := Convolution(result)).is_dilated:
        result = with_padding_multiplied(conv, result, x.sizes)  # or holes would run on past the real size
    return Padded(result, sizes)


def batched(node: Node, faults: Faults, *operands: Padded) -> Padded:
    """A transform or a solver, which works on its last axes alike for each index of the others."""
    rank = node.shape.rank
    for x in operands:
        refuse_dynamic(node, x, range(rank - (len(node.attrs["fft_length"]) if node.op is Op.FFT else 2), rank))
    return Padded(rebuilt(node, [x.array for x in operands]), _alike(node, faults, operands).sizes)


def batch_norm_inference(node: Node, faults: Faults, x: Padded, *statistics: Padded) -> Padded:
    return Padded(rebuilt(node, [each.array for each in (x, *statistics)]), x.sizes)
