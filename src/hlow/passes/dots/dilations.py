"""Polyphase decomposition: a convolution of a dilated input as plain ones, which never read the holes.

A strided convolution's gradient is one. Outputs that are a period apart meet elements with the same taps, and make a
*phase*. Phases with equally many taps are the features of one convolution, so an axis needs at most three.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

from hlow.analysis.matmuls import Convolution
from hlow.decompositions.floats import is_finite
from hlow.indexing.rounding import ceil_div
from hlow.ir import Node, Op, build, make
from hlow.ir.attributes import WindowAxis
from hlow.ir.dtypes import F32, S32, S64
from hlow.ir.records import NamedTuple
from hlow.ir.shapes import other_axes
from hlow.ir.slices import take_many

_MANY_PERIODS = 4  # enough that computing one more costs less than another convolution


def by_phases(conv: Convolution, lower: Callable[[Convolution], Node]) -> Node:
    """The convolution's result, where `lower` gives that of one with no base dilation."""
    return with_padding_multiplied(conv, _split(conv, lower)) if conv.is_dilated else lower(conv)


def with_padding_multiplied(conv: Convolution, result: Node, lengths: Mapping[int, Node] | None = None) -> Node:
    """A result that may have skipped the padding, with NaN wherever a weight that is not finite lies on those zeros.

    `lengths` are those of the input's axes that are known only at run time.
    """
    if not conv.kernel.dtype.is_float or not result.dtype.is_float:
        return result
    axes, spoilt, lengths = conv.axes, [], lengths or {}
    order = axes.kernel_input, *axes.kernel_spatial, axes.kernel_output
    finite = is_finite(build.convert(conv.kernel, conv.accumulator))
    is_not_finite = build.reduce(Op.OR, build.transpose(~finite, order), [0])
    taps = range(len(axes.kernel_spatial))
    for i, w in enumerate(conv.node.attrs["window"]):
        spatial, along = axes.input_spatial[i], axes.output_spatial[i]
        reach = abs(w.low) + abs(w.high) + conv.input.dims[spatial] * w.base_dilation + w.stride + w.window_dilation
        index = S32 if reach <= S32.max else S64
        length = build.convert(lengths[spatial], index) if spatial in lengths else conv.input.dims[spatial]
        tap = build.iota(is_not_finite.dims, i, index)
        offsets = (w.size - 1 - tap if w.reversed else tap) * w.window_dilation
        corners = build.iota(result.dims, along, index) * w.stride - w.low
        if w.low > 0:
            first = build.reduce(Op.MINIMUM, build.select(is_not_finite, offsets, index.max), taps)
            spoilt.append(build.broadcast(first, result.dims, [axes.output_feature]) < -corners)
        if w.high > 0:
            last = build.reduce(Op.MAXIMUM, build.select(is_not_finite, offsets, index.min), taps)
            end = (length - 1) * w.base_dilation
            spoilt.append(build.broadcast(last, result.dims, [axes.output_feature]) > end - corners)
    nan = build.convert(build.constant(math.nan, F32), result.dtype)
    return build.select(reduce(operator.or_, spoilt), nan, result) if spoilt else result


def _split(conv: Convolution, lower: Callable[[Convolution], Node]) -> Node:
    for i, w in enumerate(conv.node.attrs["window"]):
        if w.base_dilation > 1:
            return _DilatedAxis(conv, i).interleaved(lambda part: _split(part, lower))
    return lower(conv)


class _Phase(NamedTuple):
    taps: range  # those that meet elements
    start: int  # the element that the first of them meets, for the phase's first output


class _DilatedAxis:
    """The phases along one dilated axis. Each has `points` outputs; interleaved, the first `skipped` are not real."""

    def __init__(self, conv: Convolution, i: int) -> None:
        self.conv, self.i = conv, i
        w: WindowAxis = conv.node.attrs["window"][i]
        self.w = w
        self.length = conv.node.dims[conv.axes.output_spatial[i]]
        period = w.base_dilation // math.gcd(w.base_dilation, w.stride)
        common = math.gcd(w.base_dilation, w.window_dilation)
        self.stride, self.dilation = w.stride * period // w.base_dilation, w.window_dilation // common
        self.tap_step = w.base_dilation // common  # between the taps that meet elements
        # Phases that start alike share the input. Otherwise each is a group with a copy, as suits a depthwise one.
        self.is_depthwise = conv.is_thin and conv.batches > 1
        self.shares_input = w.stride == w.window_dilation == 1 and not self.is_depthwise
        # Beginning a little early can make more phases alike.
        early = [-(w.low + 1) % period] if self.shares_input and self.length >= _MANY_PERIODS * period else []
        choices = {n: [self._phase(output - n) for output in range(min(period, self.length))] for n in (0, *early)}
        self.skipped, self.phases = min(choices.items(), key=lambda choice: len(self._alike(choice[1])))
        self.points = ceil_div(self.skipped + self.length, period)

    def _alike(self, phases: Sequence[_Phase]) -> list[list[int]]:
        """The numbers of the phases that each convolution makes."""
        found: dict[tuple[int, int], list[int]] = {}
        for number, phase in enumerate(phases):
            start = phase.start if self.shares_input and phase.taps else 0
            found.setdefault((len(phase.taps), start), []).append(number)
        return list(found.values())

    def _phase(self, output: int) -> _Phase:
        w = self.w
        corner, common = output * w.stride - w.low, w.base_dilation // self.tap_step
        # The least tap for which corner + tap * window_dilation is a multiple of the base dilation.
        first = -corner // common * pow(self.dilation, -1, self.tap_step) % self.tap_step
        taps = range(0) if corner % common else range(first, w.size, self.tap_step)
        return _Phase(taps, (corner + first * w.window_dilation) // w.base_dilation)

    def _extent(self, phase: _Phase) -> int:
        return (self.points - 1) * self.stride + (len(phase.taps) - 1) * self.dilation + 1

    def interleaved(self, lower: Callable[[Convolution], Node]) -> Node:
        conv, node = self.conv, self.conv.node
        spatial, along = conv.axes.input_spatial[self.i], conv.axes.output_spatial[self.i]
        alike = self._alike(self.phases)

        # All share one padded input, and each crops it. A depthwise kernel pads as it reads.
        low = max([0] + [-x.start for x in self.phases if x.taps])
        high = max([0] + [x.start + self._extent(x) - conv.input.dims[spatial] for x in self.phases if x.taps])
        if self.is_depthwise and len(alike) == len(self.phases):
            low = high = 0
        padded = build.pad(conv.input, 0, [(low, high) if d == spatial else (0, 0) for d in range(len(node.dims))])
        parts = [self._part(padded, low, [self.phases[n] for n in numbers], lower) for numbers in alike]

        order = [number for numbers in alike for number in numbers]
        whole = build.concatenate(parts, along + 1)
        if order != sorted(order):
            whole = take_many(whole, along + 1, build.constant(sorted(range(len(order)), key=order.__getitem__), S32))
        whole = build.reshape(whole, _with(node.dims, along, self.points * len(order)))
        return build.slice_along(whole, along, self.skipped, self.skipped + self.length)

    def _part(self, x: Node, low: int, phases: Sequence[_Phase], lower: Callable[[Convolution], Node]) -> Node:
        """The outputs of phases that are alike, with the axes [point, phase] in place of the dilated one."""
        conv, node, axes, count = self.conv, self.conv.node, self.conv.axes, len(phases)
        spatial, along, tapped = axes.input_spatial[self.i], axes.output_spatial[self.i], axes.kernel_spatial[self.i]
        if not phases[0].taps:
            return build.full(node.shape.with_dims(_with(node.dims, along, self.points, count)), 0)
        attrs, extent, start = dict(node.attrs), self._extent(phases[0]), low + phases[0].start
        groups = conv.batches if self.shares_input else 1  # which must stay the outermost part of the features
        if not self.shares_input and count > 1:
            starts = build.broadcast(build.constant([low + each.start for each in phases], S64), (count, extent), [0])
            copies = take_many(x, spatial, starts + build.iota(starts.dims, 1, S64))
            x, start = _merged(copies, spatial, axes.input_batch if conv.groups_batch else axes.input_feature, 1), 0
            attrs["batch_group_count" if conv.groups_batch else "feature_group_count"] *= count

        firsts = build.constant([each.taps.start for each in phases], S64)
        taps = build.iota((count, len(phases[0].taps)), 1, S64) * self.tap_step
        taps += build.broadcast(firsts, taps.dims, [0])
        kernel = take_many(conv.kernel, tapped, self.w.size - 1 - taps if self.w.reversed else taps)
        kernel = _merged(kernel, tapped, axes.kernel_output, groups)

        plain = WindowAxis(taps.dims[1], self.stride, -start, start + extent - x.dims[spatial], 1, self.dilation)
        attrs["window"] = (*attrs["window"][: self.i], plain, *attrs["window"][self.i + 1 :])
        dims = _with(_with(node.dims, along, self.points), axes.output_feature, kernel.dims[axes.kernel_output])
        made = make(Op.CONVOLUTION, x, kernel, shape=node.shape.with_dims(dims), origin=node.origin, **attrs)
        return _unmerged(lower(Convolution(made)), axes.output_feature, groups, count, along + 1)


def _with(dims: Sequence[int], axis: int, *sizes: int) -> tuple[int, ...]:
    return (*dims[:axis], *sizes, *dims[axis + 1 :])


def _moved(x: Node, source: int, place: int) -> Node:
    others = other_axes(len(x.dims), [source])
    return build.transpose(x, (*others[:place], source, *others[place:]))


def _merged(x: Node, axis: int, features: int, groups: int) -> Node:
    """Without `axis`, which joins the features as [group, it, feature in the group]."""
    x = _moved(x, axis, features)
    count, size = x.dims[features : features + 2]
    dims = _with(x.dims, features)
    x = build.reshape(x, _with(dims, features, count, groups, size // groups))
    return build.reshape(_moved(x, features, features + 1), _with(dims, features, count * size))


def _unmerged(x: Node, features: int, groups: int, count: int, axis: int) -> Node:
    """The inverse of `_merged`, for an axis of `count` elements."""
    dims, size = x.dims, x.dims[features] // count
    x = _moved(build.reshape(x, _with(dims, features, groups, count, size // groups)), features + 1, features)
    return _moved(build.reshape(x, _with(dims, features, count, size)), features, axis)
