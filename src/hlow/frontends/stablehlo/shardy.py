"""Shardy's meshes and shardings, and those from before Shardy, as the shardings of HLO."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hlow.errors import ShapeError, Span, UnsupportedError
from hlow.frontends import shardings
from hlow.frontends.lexer import DIGITS, QUOTED
from hlow.frontends.mlir.tree import Tree
from hlow.ir import Dims, Node, Shape
from hlow.ir.sharding import (
    MAX_DEVICES,
    WHOLE,
    MeshAxis,
    Partitioning,
    Sharding,
    are_independent,
    checked_partitioning,
    joined,
)

_AXIS = re.compile(rf"({QUOTED})\s*=\s*([1-9][0-9]{{0,8}})")
_DEVICE_IDS = re.compile(r"device_ids\s*+=\s*+\[([0-9,\s]*+)\]")
_BRACED = rf"\{{((?:{QUOTED}|[^{{}}\"])*+)\}}"
_SHARDING = re.compile(
    rf"<\s*(?:@([\w.$-]+)|mesh(<(?:{QUOTED}|[^<>\"])*+>))\s*+,\s*+\[((?:{QUOTED}|[^][\"])*+)\]((?:{QUOTED}|[^<>\"])*+)>"
)
_DIMENSION = re.compile(_BRACED)
_UNREDUCED = re.compile(rf"\bunreduced\s*=\s*(\w*){_BRACED}")
_PART = re.compile(rf"({QUOTED})(?::\(([0-9]{{1,9}})\)([0-9]{{1,9}}))?")  # "x":(2)4 is a sub-axis

Attrs = Mapping[str, Any]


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


class Meshes:
    """The meshes of a module, and the axes that are manual where its conversion has got to."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.manual = tree, WHOLE
        sizes = [math.prod(int(size) for _, size in _AXIS.findall(text)) for text in tree.meshes.values()]
        if max(sizes, default=1) > MAX_DEVICES:
            raise UnsupportedError(f"a mesh has over {MAX_DEVICES:,} devices, the limit")
        replicas, partitions = (tree.attrs.get(f"mhlo.num_{name}") for name in ("replicas", "partitions"))
        replicas, partitions = (n if type(n) is int else 1 for n in (replicas, partitions))
        self.count = max(tree.partitions, partitions, *sizes)
        has_shardings = max([tree.partitions, *sizes]) > 1 or (self.count > 1 and _has_older_shardings(tree))
        self.partitioning: Partitioning = checked_partitioning(replicas, self.count, has_shardings)
        self._read: dict[str, list[Written]] = {}

    @property
    def has_free_axes(self) -> bool:
        return self.partitioning.is_automatic and self.manual.size < self.count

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

    def constrained(self, values: Sequence[Node], attrs: Attrs, span: Span, *, is_kept: bool = False) -> list[Node]:
        """The values, with any sharding that their op's, argument's or result's attributes give them."""
        if "sdy.sharding" in attrs and all(isinstance(x.type, Shape) for x in values):
            if self.only_device(attrs, span):
                return list(values)
            written = self.read_for(attrs["sdy.sharding"], values, span)
            return [self.constraint(x, each, is_kept=is_kept) for x, each in zip(values, written)]
        if "mhlo.sharding" in attrs:
            parts = [part for x in values for part in shardings.parts_of(x.type)]
            given = iter(shardings.read_shardings(str(attrs["mhlo.sharding"]), parts, self.count, span))
            return [shardings.all_constrained(x, given, is_kept=is_kept) for x in values]
        return list(values)

    def constraint(self, x: Node, written: Written, *, is_kept: bool = False) -> Node:
        sharding = written.sharding(self.manual)
        if written.device is not None or not shardings.says_something(x.shape, sharding):
            return x
        return shardings.constrained(x, sharding, written.open_dims, is_kept=is_kept)

    def only_device(self, attrs: Attrs, span: Span) -> Sharding | None:
        """The sharding of a custom call that one partition makes alone."""
        if "mhlo.sharding" in attrs:
            return shardings.only_device(str(attrs["mhlo.sharding"]))
        devices = [each.device for each in self.read(attrs.get("sdy.sharding", ""), span) if each.device is not None]
        return Sharding(device=devices[0]) if devices else None

    def with_manual(self, names: object, written: Sequence[Written], span: Span) -> MeshAxis:
        """What is manual inside a manual computation on these axes. With no shardings, any mesh serves."""
        wanted = [found[0] for found in _PART.findall(str(names))]
        meshes = [each.mesh for each in written] + [self._axes_of(text, span) for text in self.tree.meshes.values()]
        for mesh in meshes:
            if mesh.keys() >= set(wanted):
                return joined(self.manual, *(mesh[name] for name in wanted))
        raise ShapeError(f"no mesh has the manual axes {', '.join(wanted)}", span)

    def _written(self, span: Span, name: str, inline: str, body: str, rest: str) -> Written:
        if not inline and name not in self.tree.meshes:
            raise ShapeError(f"the mesh @{name} is not defined", span)
        text = inline or self.tree.meshes[name]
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
        stride = math.prod(sizes.values())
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


def _has_older_shardings(tree: Tree) -> bool:
    return "mhlo.sharding" in tree.source.text and shardings.is_unpartitioned(tree.source.text)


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
