"""Shardy's meshes and shardings, as both MLIR and HLO spell them, and the edges of a manual computation."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

from hlow.errors import ShapeError, Span, UnsupportedError
from hlow.frontends import shardings
from hlow.frontends.lexer import DIGITS, QUOTED
from hlow.frontends.patterns import regex
from hlow.ir import Dims, Node, Shape
from hlow.ir.limits import checked_shape
from hlow.ir.records import NamedTuple
from hlow.ir.sharding import (
    FULL_TO_SHARD,
    MAX_DEVICES,
    SHARD_TO_FULL,
    WHOLE,
    MeshAxis,
    Sharding,
    are_independent,
    joined,
)

_AXIS = regex(rf"({QUOTED})\s*=\s*([1-9][0-9]{{0,8}})")
_DEVICE_IDS = regex(r"device_ids\s*+=\s*+\[([0-9,\s]*+)\]")
_BRACED = rf"\{{((?:{QUOTED}|[^{{}}\"])*+)\}}"
_SHARDING = regex(
    rf"<\s*(?:@([\w.$-]+)|mesh(<(?:{QUOTED}|[^<>\"])*+>))\s*+,\s*+\[((?:{QUOTED}|[^][\"])*+)\]((?:{QUOTED}|[^<>\"])*+)>"
)
_DIMENSION = regex(_BRACED)
_UNREDUCED = regex(rf"\bunreduced\s*=\s*(\w*){_BRACED}")
_PART = regex(rf"({QUOTED})(?::\(([0-9]{{1,9}})\)([0-9]{{1,9}}))?")  # "x":(2)4 is a sub-axis


class Written(NamedTuple):
    """One of Shardy's shardings."""

    mesh: Mapping[str, MeshAxis]
    dims: tuple[tuple[MeshAxis, ...], ...]  # what splits each axis of the array, major first
    unreduced: tuple[MeshAxis, ...]
    open_dims: Dims
    device: int | None

    def sharding(self, manual: MeshAxis) -> Sharding:
        """As a computation sees it that is manual along some axes, and so has them taken away."""

        def product(axes: Sequence[MeshAxis]) -> MeshAxis:
            return math.prod((axis for axis in axes if not manual.holds(axis)), start=WHOLE)

        return Sharding(tuple(map(product, self.dims)), product(self.unreduced), manual)


def devices_of(meshes: Mapping[str, str]) -> int:
    """How many the largest has."""
    return max(map(_device_count, meshes.values()), default=1)


def _device_count(mesh: str) -> int:
    count = 1
    for _, size in _AXIS.findall(mesh):
        count *= int(size)
        if count > MAX_DEVICES:  # at once, since a product of many sizes takes quadratic time
            raise UnsupportedError(f"a mesh has over {MAX_DEVICES:,} devices, the limit")
    return count


class ShardyReader:
    """Reads shardings on a module's meshes, each given by its name and its text, of `count` devices."""

    def __init__(self, meshes: Mapping[str, str], count: int) -> None:
        self.meshes, self.count = meshes, count
        self.manual = WHOLE  # the axes that are manual where the reading has got to
        self._read: dict[str, list[Written]] = {}

    def read(self, text: object, span: Span) -> list[Written]:
        text = str(text)
        if text not in self._read:
            self._read[text] = [self._written(span, *found) for found in _SHARDING.findall(text)]
        return self._read[text]

    def read_for(self, text: object, values: Sequence[Node], span: Span) -> list[Written]:
        written = self.read(text, span)
        ranks = [x.shape.rank if isinstance(x.type, Shape) else -1 for x in values]
        if len(written) != len(values) or any(w.device is None and len(w.dims) != n for w, n in zip(written, ranks)):
            raise ShapeError(f"expected a sharding for each of {[x.type for x in values]}", span)
        return written

    def with_manual(self, names: object, written: Sequence[Written], span: Span) -> MeshAxis:
        """What is manual inside a manual computation on these axes. With no shardings, any mesh serves."""
        wanted = [found[0] for found in _PART.findall(str(names))]
        meshes = [each.mesh for each in written] + [self._axes_of(text, span) for text in self.meshes.values()]
        for mesh in meshes:
            if mesh.keys() >= set(wanted):
                return joined(self.manual, *(mesh[name] for name in wanted))
        raise ShapeError(f"no mesh has the manual axes {', '.join(wanted)}", span)

    def _written(self, span: Span, name: str, inline: str, body: str, rest: str) -> Written:
        if not inline and name not in self.meshes:
            raise ShapeError(f"the mesh @{name} is not defined", span)
        text = inline or self.meshes[name]
        mesh, ids, unreduced = self._axes_of(text, span), _device_ids(text), _UNREDUCED.search(rest)
        if unreduced and unreduced[1] not in ("", "sum"):
            raise UnsupportedError(f"an unreduced value must be a partial sum, not a partial {unreduced[1]}", span)
        listed = _DIMENSION.findall(body)
        dims = tuple(_parts(each, mesh, span) for each in listed)
        partial = _parts(unreduced[2] if unreduced else "", mesh, span)
        if not are_independent(*partial, *(axis for axes in dims for axis in axes)):
            raise ShapeError("a sharding may name each axis of its mesh only once", span)
        open_dims = tuple(d for d, each in enumerate(listed) if each.rstrip().endswith("?"))
        return Written(mesh, dims, partial, open_dims, ids[0] if ids and not mesh else None)

    def _axes_of(self, text: str, span: Span) -> dict[str, MeshAxis]:
        sizes = {name: int(size) for name, size in _AXIS.findall(text)}
        stride = _device_count(text)
        if stride == 1:
            return dict.fromkeys(sizes, WHOLE)
        ids = _device_ids(text) or range(stride)
        if stride != self.count or sorted(ids) != list(range(stride)):
            raise ShapeError(f"every mesh must have each of the program's {self.count} devices once", span)
        places, axes = sorted(range(stride), key=ids.__getitem__), {}
        for name, size in sizes.items():
            stride //= size
            axes[name] = MeshAxis(place // stride % size for place in places)
        return axes


def _device_ids(mesh: str) -> list[int]:
    found = _DEVICE_IDS.search(mesh)
    return [int(number) for number in re.findall(DIGITS, found[1])] if found else []


def _parts(text: str, mesh: Mapping[str, MeshAxis], span: Span) -> tuple[MeshAxis, ...]:
    axes = []
    for name, before, size in _PART.findall(text):
        if name not in mesh or (size and (int(before) * int(size) == 0 or mesh[name].size % (int(before) * int(size)))):
            raise ShapeError(f"{name} is not an axis of the mesh, or cannot be split so", span)
        axes.append(mesh[name].major(int(before) * int(size)).minor(int(size)) if size else mesh[name])
    return tuple(filter(None, axes))


def entering(x: Node, written: Written, outer: MeshAxis, inner: MeshAxis) -> Node:
    if x.type.holds_token:
        return x
    parts = _manual_parts(written, outer, inner)
    if any(n % count for n, count in zip(x.dims, parts)):
        raise ShapeError(f"{x.type} cannot be split evenly in {parts} parts")
    shape = x.shape.with_dims(n // count for n, count in zip(x.dims, parts))
    outside, inside = _sides(written, shape.dims, outer, inner)
    return shardings.marked(FULL_TO_SHARD, shardings.constrained(x, outside), shape, inside)


def leaving(x: Node, written: Written, outer: MeshAxis, inner: MeshAxis) -> Node:
    if x.type.holds_token:
        return x
    dims = [n * count for n, count in zip(x.dims, _manual_parts(written, outer, inner))]
    outside, inside = _sides(written, x.dims, outer, inner)
    whole = checked_shape(x.dtype, dims, x.span)
    return shardings.marked(SHARD_TO_FULL, shardings.constrained(x, inside), whole, outside)


def _manual_parts(written: Written, outer: MeshAxis, inner: MeshAxis) -> list[int]:
    return [a.size // b.size for a, b in zip(written.sharding(outer).dims, written.sharding(inner).dims)]


def _sides(written: Written, dims: tuple[int, ...], outer: MeshAxis, inner: MeshAxis) -> tuple[Sharding, Sharding]:
    """The shardings outside and inside, under which a device holds the same elements. `dims` are the sizes inside."""
    outside, inside = written.sharding(outer), written.sharding(inner)
    for d, (n, free) in enumerate(zip(dims, inside.dims)):
        if n % free.size:  # the two sides would have their padding in different places
            outside = outside.with_dim(d, outside.dims[d].major(outside.dims[d].size // free.size))
            inside = inside.with_dim(d, free.major(1))
    return outside, inside
