"""Halo exchange: an op whose windows slide along a split axis gets its neighbours' edges. In XLA: ExchangeHalo.

A slice and a pad are such ops too, with windows of one element. So stencils, pools and convolutions all stay split.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from hlow.analysis.factors import Factor
from hlow.ir import Node, Op, build
from hlow.ir.attributes import Padding, Range, WindowAxis
from hlow.ir.sharding import MeshAxis
from hlow.ir.slices import window_at
from hlow.passes.sharding.spmd.shards import Partition


class Sliding(NamedTuple):
    """Result i reads `extent` of an axis's `size` elements, from `i * stride + offset`."""

    size: int
    stride: int
    offset: int
    extent: int
    attr: str  # the attribute that says so, and the axis's place in it
    place: int


def sliding_factors(node: Node) -> Iterator[tuple[Factor, Sliding]]:
    """Each such axis as a factor of the result's size. An operand's axis has a size of its own."""
    if node.op not in (Op.SLICE, Op.PAD, Op.REDUCE_WINDOW, Op.CONVOLUTION):
        return
    x, results = node.operands[0], list(node.type.leaves())
    attr = {Op.SLICE: "slice", Op.PAD: "padding"}.get(node.op, "window")
    labels, every = node.attrs.get("dim_labels"), range(x.shape.rank)
    axes = zip(labels.input_spatial, labels.output_spatial) if labels else zip(every, every)
    for place, (each, (d, out)) in enumerate(zip(node.attrs[attr], axes)):
        # A window as long as its axis may be a running total, which in pieces would take quadratic time.
        if (reach := _reach(each)) and not (node.op is Op.REDUCE_WINDOW and each.size >= x.dims[d]):
            operands = (d, None) if labels else tuple(d if y.dims else None for y in node.operands)
            factor = Factor(results[0].dims[out], operands, (out,) * len(results))
            yield factor, Sliding(x.dims[d], *reach, attr, place)


def _reach(each: Range | Padding | WindowAxis) -> tuple[int, int, int] | None:
    if isinstance(each, Range):
        return each.stride, each.start, 1
    if isinstance(each, Padding):
        return None if each.interior else (1, -each.low, 1)
    return None if each.base_dilation > 1 else (each.stride, -each.low, (each.size - 1) * each.window_dilation + 1)


def without_padding(attrs: dict[str, Any], sliding: Sliding) -> None:
    """Change an op's attributes to suit an operand that has its halo."""
    axes = list(attrs[sliding.attr])
    if sliding.attr == "slice":
        axes[sliding.place] = Range(0, -1, sliding.stride)
    else:
        axes[sliding.place] = axes[sliding.place]._replace(low=0, high=0)
    attrs[sliding.attr] = tuple(axes)


class Halo:
    """What each of `parts` shards needs of the others', for its share of `results`."""

    def __init__(self, sliding: Sliding, results: int, parts: int) -> None:
        self.size, self.held, each = sliding.size, -(-sliding.size // parts), -(-results // parts)
        self.length = (each - 1) * sliding.stride + sliding.extent
        self.starts = [p * each * sliding.stride + sliding.offset for p in range(parts)]
        self.is_padded = False  # whether any result reads beyond the operand
        needed: dict[int, tuple[int, int]] = {}  # by position, counted from the start of its own shard
        for p, start in enumerate(self.starts):
            if (count := min(each, results - p * each)) > 0:
                end = start + (count - 1) * sliding.stride + sliding.extent
                self.is_padded |= start < 0 or end > self.size
                if max(start, 0) < min(end, self.size):
                    needed[p] = max(start, 0) - p * self.held, min(end, self.size) - p * self.held
        self.needed = needed
        self.first = min((low for low, _ in needed.values()), default=0)
        self.last = max((high for _, high in needed.values()), default=1)

    def pieces(self) -> Iterator[tuple[int, int, int]]:
        """How many positions away each comes from, and its range in that shard."""
        for shift in range(self.first // self.held, (self.last - 1) // self.held + 1):
            base = shift * self.held
            yield shift, max(self.first - base, 0), min(self.last - base, self.held)

    def exchange(
        self, partition: Partition, x: Node, d: int, axis: MeshAxis, others: Iterable[MeshAxis], padding: Any
    ) -> Node:
        groups, pieces = partition.groups(axis, others), []
        for shift, low, high in self.pieces():
            base = shift * self.held
            takers = [p for p, (a, b) in self.needed.items() if a < base + high and base + low < b]
            piece = build.slice_along(x, d, low, high)
            if shift and takers:
                pairs = [(group[p + shift], group[p]) for group in groups for p in takers]
                piece = partition.permute(piece, pairs, "a halo")
            pieces.append(piece)
        window = self._window(partition, build.concatenate(pieces, d), d, axis)
        if not self.is_padded:
            return window
        at = partition.indices(window, d, partition.own(self.starts, axis))
        return build.select((at >= 0) & (at < self.size), window, padding)

    def _window(self, partition: Partition, joined: Node, d: int, axis: MeshAxis) -> Node:
        """A shard that needs nothing may start anywhere, so it starts where another does."""
        offsets = {p: self.starts[p] - p * self.held - self.first for p in self.needed} or {0: 0}
        low, high = min(offsets.values()), max(offsets.values())
        amounts = -low, high + self.length - joined.dims[d]
        padded = build.pad(joined, 0, [amounts if each == d else (0, 0) for each in range(len(joined.dims))])
        if low == high:
            return padded
        start = partition.own([offsets.get(p, low) - low for p in range(axis.size)], axis)
        return window_at(padded, d, start, self.length)
