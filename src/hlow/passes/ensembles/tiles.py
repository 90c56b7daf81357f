"""Rewriting a region as a loop over tiles of its members. The trips of that loop are independent of each other."""

from __future__ import annotations

from collections.abc import Callable

from hlow.analysis.splats import splat_value
from hlow.indexing.rounding import ceil_div
from hlow.ir import Computation, DType, Node, Op, Origin, Shape, build, make
from hlow.passes.ensembles.lanes import Tiling
from hlow.passes.ensembles.members import Members, Scope, Site
from hlow.passes.ensembles.regions import Region
from hlow.passes.ensembles.ties import Axis, Tie


def tiled(region: Region, tiling: Tiling) -> tuple[Node, dict[Node, Node]]:
    """The loop, and what replaces each value that is used outside the region."""
    trips, exports = ceil_div(tiling.members, tiling.size), region.exports()
    axes, padded = [region.axes.get(x) for x in exports], trips * tiling.size
    rooms = []
    for x, axis in zip(exports, axes):
        outer, inner = tiling.split(x.dims, axis) if axis else (1, x.shape.size)
        rooms.append(build.full(x.shape.with_dims((outer, padded if axis else trips, inner)), 0))
    zero = build.constant(0, DType.S64)
    operands = [zero, zero, *rooms]
    parameters = first, trip, *written = build.parameters_like(operands)

    def passed(x: Node) -> Node:
        operands.append(x)
        parameters.append(build.parameter(len(parameters), x.type))
        return parameters[-1]

    frame, note = _Frame(tiling, first, passed), f"{tiling.members} members in tiles of {tiling.size}"
    for node in region.nodes:
        if members := region.loops.get(node):
            frame.control(members, members.site)
            frame.new[node].origin = noted(node, note if trips == 1 else "")  # a loop of one trip is inlined
        else:
            frame.instruction(node, region.ties.get(node), region.axes.get(node))
    results = [first + tiling.size, trip + 1]
    for x, axis, room in zip(exports, axes, written):
        tile = frame.new[x]
        part = tiling.members_inside(tile, x.dims, axis) if axis else build.reshape(tile, (1, 1, x.shape.size))
        results.append(make(Op.DYNAMIC_UPDATE_SLICE, room, part, zero, first if axis else trip, zero))
    body = Computation("tile", parameters, build.tuple_of(results))
    condition = build.trace("more_tiles", body.parameter_shapes, lambda first, *_: first < padded)
    origin = noted(region.first, note)._replace(is_over_tiles=True)
    loop = make(Op.LOOP, *operands, condition=condition, body=body, trip_count=trips, origin=origin)

    def whole(x: Node, room: Node) -> Node:
        if x in region.axes:
            return _whole(room, tiling)
        return build.reduce(Op.ADD, room, [1]) if x in region.partial else build.slice_along(room, 1, 0, 1)

    return loop, {x: build.reshape(whole(x, room), x.dims) for x, room in zip(exports, build.elements(loop)[2:])}


def noted(loop: Node, note: str) -> Origin:
    return (loop.origin or Origin())._replace(tiling=note)


def _whole(room: Node, tiling: Tiling) -> Node:
    """A last tile that steps back repeats some members. They have places of their own, or two threads would meet."""
    padded, rest = room.dims[1], tiling.members % tiling.size
    if not rest:
        return room
    parts = build.slice_along(room, 1, 0, padded - tiling.size), build.slice_along(room, 1, padded - rest, padded)
    return build.concatenate(parts, 1)


class _Frame:
    """What the values of one computation become in the tile that starts at member `first`."""

    def __init__(self, tiling: Tiling, first: Node, outside: Callable[[Node], Node] | None = None) -> None:
        self.tiling, self.first, self.outside = tiling, first, outside
        self.new: dict[Node, Node] = {}
        self.tiled: set[Node] = set()

    def shared(self, x: Node) -> Node:
        if x not in self.new:
            assert self.outside
            self.new[x] = x if x.op is Op.IOTA or splat_value(x) is not None else self.outside(x)
        return self.new[x]

    def operand(self, x: Node, axis: Axis | None) -> Node:
        if x in self.tiled:
            return self.new[x]
        if axis is None:
            return self.shared(x)
        if x.op is Op.BROADCAST and axis.dim not in x.attrs["dimensions"] and x.operands[0] not in self.tiled:
            return self.tiling.apply(x, Tie((None,), axis), [self.shared(x.operands[0])])
        if x.op is Op.IOTA and axis.dim != x.attrs["iota_dimension"]:
            return build.iota(self.tiling.dims(x.dims, axis), x.attrs["iota_dimension"], x.dtype)
        return self.tiling.take(self.shared(x), axis, self.first)

    def instruction(self, node: Node, tie: Tie | None, axis: Axis | None) -> None:
        if tie:
            self.new[node] = self.tiling.apply(node, tie, list(map(self.operand, node.operands, tie.operands)))
        elif node.op is Op.GET_TUPLE_ELEMENT:
            self.new[node] = build.element(self.new[node.operands[0]], node.attrs["index"])
        else:
            self.new[node] = node.with_operands(map(self.shared, node.operands))
        if axis:
            self.tiled.add(node)

    def control(self, members: Members, site: Site) -> None:
        """Its computations take one more invariant: the tile's first member."""
        node, is_loop = site.node, site.node.op is Op.LOOP
        operands = [*map(self.operand, node.operands, map(members.axes.get, site.operands)), self.first]
        shapes = [x.shape for x in operands[0 if is_loop else 1 :]]
        callees = [self._callee(members, site, scope, shapes) for scope in site.scopes]
        attrs = dict(zip(("condition", "body"), callees)) if is_loop else {"branch_computations": callees}
        self.new[node] = make(node.op, *operands, origin=noted(node, ""), **{**node.attrs, **attrs})

    def _callee(self, members: Members, site: Site, scope: Scope, shapes: list[Shape]) -> Computation:
        old, parameters = scope.computation, [build.parameter(i, shape) for i, shape in enumerate(shapes)]
        frame, votes = _Frame(self.tiling, parameters[-1]), members.votes.get(scope, ())
        frame.new.update(zip(old.parameters, parameters))
        frame.tiled.update(x for x in old.parameters if (scope, x) in members.axes)
        for node in old.nodes[len(old.parameters) :]:
            if node in scope.sites:
                frame.control(members, scope.sites[node])
            elif node in votes:
                tile, initial = (frame.new[x] for x in node.operands)
                attrs = {**node.attrs, "dimensions": range(len(tile.dims))}
                frame.new[node] = make(Op.REDUCE, tile, initial, origin=node.origin, **attrs)
            elif scope is members.site.scopes[-1] and node in members.sums:
                tiles = list(map(frame.operand, node.operands, members.sums[node]))
                frame.new[node] = self.tiling.partial_sum(node, tiles, frame.first)
            elif node.op is Op.OPT_BARRIER:
                axes = map(members.axes.get, scope.barriers[node])
                frame.new[node] = make(node.op, build.tuple_of(map(frame.operand, node.operands[0].operands, axes)))
            elif node.op is not Op.TUPLE:
                frame.instruction(node, members.ties.get((scope, node)), members.axes.get((scope, node)))
        if old.root.op is not Op.TUPLE:
            return Computation(old.name, parameters, frame.new[old.root])
        results = map(frame.operand, old.results, map(members.axes.get, site.results))
        return Computation(old.name, parameters, build.tuple_of(results))
