"""Shardy's manual computations on a mesh of several devices: the program becomes that of one partition.

Outside them a value is either whole on every device, or sharded. A sharded one is a stand-in, of the whole's type, for
the device's own shard. It may only go on to another manual computation or out of the program.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hlow.errors import ShapeError, Span, UnsupportedError
from hlow.frontends.lexer import QUOTED
from hlow.frontends.mlir.tree import Tree
from hlow.frontends.stablehlo.call_graph import callees_of, operations_in
from hlow.ir import AnyShape, Computation, Node, Op, Shape, build, make
from hlow.ir.cached import cached
from hlow.ir.limits import checked_shape
from hlow.ir.sharding import MAX_DEVICES, NEEDS_PARTITIONING, MeshAxis, Partitioning, Sharding, checked_partitioning

MANUAL = "sdy.manual_computation"
_AXIS = re.compile(rf"({QUOTED})\s*=\s*([1-9][0-9]{{0,8}})")
_SHARDING = re.compile(rf"<\s*(?:@([\w.$-]+)|mesh(<[^<>]*+>))\s*+,\s*+\[((?:{QUOTED}|[^][\"])*+)\]")
_DIMENSION = re.compile(rf"\{{((?:{QUOTED}|[^{{}}\"])*+)\}}")
_NAME = re.compile(rf"{QUOTED}[^,]*")

Attrs = Mapping[str, Any]


class Shards:
    """The meshes of a module, and its sharded values in one conversion."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.count = max([tree.partitions, *(_parts(_axes_of(text).values()) for text in tree.meshes.values())])
        self.is_manual = tree.partitions > 1 or (self.count > 1 and MANUAL in tree.source.text)
        self.sharded: dict[Node, Sharding] = {}
        self._cuts: dict[tuple[Node, Sharding], Node] = {}

    def read(self, text: object, shapes: Sequence[AnyShape], span: Span | None) -> list[Sharding]:
        """The sharding of each of some values, from an attribute's text."""
        shardings = []
        for name, inline, body in _SHARDING.findall(str(text)):
            mesh = _axes_of(written := inline or self.tree.meshes.get(name, ""))
            if mesh and (_parts(mesh.values()) not in (1, self.count) or "device_ids" in written):
                raise UnsupportedError("a program's meshes must all have the same devices, in the same order", span)
            names = [[name.strip() for name in _NAME.findall(each)] for each in _DIMENSION.findall(body)]
            if unknown := [name for each in names for name in each if name not in mesh]:
                raise UnsupportedError(f"{unknown[0]} is not a whole axis of its mesh", span)
            axes = [[mesh[name] for name in each] for each in names]
            if len({name for each in names for name in each}) != sum(map(len, names)):
                raise ShapeError("a sharding may name each axis of its mesh only once", span)
            shardings.append(tuple(tuple(axis for axis in each if axis.size > 1) for each in axes))
        if list(map(len, shardings)) != [shape.rank if isinstance(shape, Shape) else -1 for shape in shapes]:
            raise ShapeError(f"expected a sharding for each of {list(shapes)}", span)
        return shardings

    def shard_of(self, x: Node, sharding: Sharding, span: Span | None) -> Node:
        """This device's part of a value."""
        if x in self.sharded and self.sharded[x] != sharding:
            raise UnsupportedError(f"{x.type} is sharded otherwise than this expects, so it {NEEDS_PARTITIONING}", span)
        if x in self.sharded:
            return x.operands[0]
        if not any(sharding):
            return x
        if (x, sharding) not in self._cuts:
            sizes, partition = _shard_shape(x.shape, sharding, span).dims, make(Op.PARTITION_ID)
            starts = [_shard_index(partition, axes) * size for axes, size in zip(sharding, sizes)]
            self._cuts[x, sharding] = make(Op.DYNAMIC_SLICE, x, *starts, dynamic_slice_sizes=sizes)
        return self._cuts[x, sharding]

    def whole_of(self, shard: Node, sharding: Sharding) -> Node:
        if not any(sharding):
            return shard
        shape = checked_shape(shard.dtype, [n * _parts(axes) for n, axes in zip(shard.dims, sharding)], shard.span)
        stand_in = make(Op.CUSTOM_CALL, shard, shape=shape, custom_call_target="SPMDShardToFullShape")
        self.sharded[stand_in] = sharding
        return stand_in

    @cached
    def manual_functions(self) -> set[str]:
        """Those that hold a manual computation, or call one that does."""
        found, callers = set(), defaultdict(set)
        for name, function in self.tree.functions.items():
            for op in operations_in(function.regions):
                if op.name == MANUAL:
                    found.add(name)
                for callee in callees_of(op):
                    callers[callee].add(name)
        pending = list(found)
        while pending:
            new = callers[pending.pop()] - found
            found |= new
            pending += new
        return found

    def declared(self, attrs: Attrs, shape: AnyShape, span: Span) -> Sharding | None:
        """The sharding in an argument's or a result's attributes, unless it is left open."""
        text = str(attrs.get("sdy.sharding", "?"))
        return None if "?" in text else self.read(text, [shape], span)[0]

    def argument(self, number: int, shape: AnyShape, attrs: Attrs, span: Span) -> tuple[Node, Node]:
        """A parameter of the partition's program, and the value that it is to the program of whole arrays."""
        sharding = self.declared(attrs, shape, span) or ()
        parameter = build.parameter(number, _shard_shape(shape, sharding, span) if isinstance(shape, Shape) else shape)
        return parameter, self.whole_of(parameter, sharding)

    def result(self, x: Node, attrs: Attrs, span: Span) -> tuple[Node, Sharding]:
        sharding = self.declared(attrs, x.type, span)
        sharding = self.sharded.get(x, ()) if sharding is None else sharding
        return self.shard_of(x, sharding, span), sharding

    def narrowed(self, entry: Computation, is_open: Sequence[bool]) -> tuple[Computation, list[Sharding]]:
        """A parameter with no sharding of its own, of which only one shard is used, becomes that shard."""
        self._refuse_other_uses(entry)
        known = {stand_in.operands[0]: sharding for stand_in, sharding in self.sharded.items()}
        cuts = {cut: sharding for (_, sharding), cut in self._cuts.items()}
        parameters, shardings, replaced = [], [], {}
        for number, x in enumerate(entry.parameters):
            users = entry.users[x]
            if is_open[number] and len(users) == 1 and users[0] in cuts and x is not entry.root:
                replaced[users[0]] = build.parameter(number, users[0].type, x.origin)
                parameters.append(replaced[users[0]])
                shardings.append(cuts[users[0]])
            else:
                parameters.append(x)
                shardings.append(() if is_open[number] else known.get(x, ()))
        new = build.substitute(entry, replaced)
        return Computation(entry.name, parameters, new[entry.root], [new[x] for x in entry.effects]), shardings

    def _refuse_other_uses(self, entry: Computation) -> None:
        for computation in entry.call_graph():
            for node in computation.nodes:
                for x in filter(self.sharded.__contains__, (*node.operands, computation.root)):
                    message = f"{x.type} is sharded, and is used outside shard_map; that {NEEDS_PARTITIONING}"
                    raise UnsupportedError(message, (x.span if x is computation.root else node.span) or x.span)

    def partitioning(self, described: Sequence[Attrs]) -> Partitioning:
        """That of a module with no manual computation on several devices."""
        replicas, partitions = (self.tree.attrs.get(f"mhlo.num_{name}") for name in ("replicas", "partitions"))
        replicas, partitions = (n if type(n) is int else 1 for n in (replicas, partitions))
        is_sharded = self.count > 1 or any("devices=" in str(attrs.get("mhlo.sharding")) for attrs in described)
        return checked_partitioning(replicas, max(partitions, self.count), is_sharded)


def _axes_of(mesh: str) -> dict[str, MeshAxis]:
    axes, stride = {}, 1
    for name, size in reversed(_AXIS.findall(mesh)):
        axes[name] = MeshAxis(name, int(size), stride)
        stride *= int(size)
        if stride > MAX_DEVICES:
            raise UnsupportedError(f"a mesh has over {MAX_DEVICES:,} devices, the limit")
    return axes


def _parts(axes: Iterable[MeshAxis]) -> int:
    return math.prod(axis.size for axis in axes)


def _shard_shape(shape: Shape, sharding: Sharding, span: Span | None) -> Shape:
    if any(n % _parts(axes) for n, axes in zip(shape.dims, sharding)):
        raise ShapeError(f"{shape} cannot be split evenly in {list(map(_parts, sharding))} parts", span)
    return shape.with_dims(n // _parts(axes) for n, axes in zip(shape.dims, sharding)) if any(sharding) else shape


def _shard_index(partition: Node, axes: Sequence[MeshAxis]) -> Node:
    index = partition.filled(0)
    for axis in axes:
        index = index * axis.size + (partition / axis.stride).apply(Op.REMAINDER, axis.size)
    return index
