"""Ensembles: a loop whose members never mix, as `vmap` makes, becomes a loop over tiles of them around the whole of it.

Before:
    loop (1000 trips) { x = f32[64,2] step(x) }
After:
    loop (4 tiles) { t = f32[2,16] take(x); loop (1000 trips) { t = step(t) }; put(t) }

XLA has no counterpart. The trips over tiles are independent, which `buffers.independent_trips` finds for itself.
"""

from __future__ import annotations

from contextlib import suppress

from hlow.ir import Computation, Node, Op, Origin
from hlow.ir.rewrite import map_callees, rebuild
from hlow.ir.subgraphs import replace_uses
from hlow.passes.ensembles.lanes import Tiling
from hlow.passes.ensembles.members import CONTROL, Members, NotAnEnsembleError, Site
from hlow.passes.ensembles.regions import Region
from hlow.passes.ensembles.sizing import TilePolicy, Work
from hlow.passes.ensembles.stopping import check_stopping
from hlow.passes.ensembles.ties import Axis
from hlow.passes.ensembles.tiles import noted, tiled
from hlow.passes.simplify import simplify

_MOST_CANDIDATES = 8


def tile_ensembles(entry: Computation, policy: TilePolicy) -> Computation:
    """Outer loops are tried first. Each loop's origin then says what became of it, for `explain`."""
    new = _tile_loops(entry, policy)
    return entry if new is entry else simplify(new)


def _tile_loops(computation: Computation, policy: TilePolicy) -> Computation:
    if not any(node.op in CONTROL for node in computation.nodes):
        return computation
    tried: dict[int, Origin | None] = {}  # by identity: a loop keeps its origin when its operands are replaced
    made: set[int] = set()
    pending = list(reversed(computation.nodes))
    while pending:
        if (loop := pending.pop()).op is not Op.LOOP or id(loop.origin) in tried:
            continue
        try:
            new, replacements = tiled(*_tiles_for(computation, loop, policy))
        except NotAnEnsembleError as error:
            loop.origin = noted(loop, f"not tiled: {error}")
            tried[id(loop.origin)] = loop.origin
        else:
            tried[id(new.origin)] = new.origin
            made.add(id(new.origin))
            computation = replace_uses(computation, replacements)
            pending = list(reversed(computation.nodes))

    def within(old: Node, node: Node) -> Node:
        is_open = node.op in CONTROL and id(node.origin) not in made
        return map_callees(node, lambda callee: _tile_loops(callee, policy)) if is_open else node

    return rebuild(computation, within)


def _tiles_for(computation: Computation, loop: Node, policy: TilePolicy) -> tuple[Region, Tiling]:
    members, size = _best_axis(computation, loop, policy)

    def prove(later: Node, given: dict[int, Axis]) -> Members | None:
        with suppress(NotAnEnsembleError):
            found = Members(_site_of(later), members.count)
            found.find(given)
            _check_stopping(computation, found)
            return found if Work(found, policy).suits(size) else None
        return None

    return Region(computation, members, prove), Tiling(members.count, size)


def _best_axis(computation: Computation, loop: Node, policy: TilePolicy) -> tuple[Members, int]:
    """The longest axis of the state that will do, and a tile's size. Else what stopped the one that got furthest."""
    state = enumerate(loop.operands[: len(loop.attrs["body"].results)])
    axes = sorted(((n, i, d) for i, x in state for d, n in enumerate(x.dims) if n > 1), key=lambda each: -each[0])
    if not axes:
        raise NotAnEnsembleError("its state is all scalars")
    site, seen, failures = _site_of(loop), set[tuple[object, Axis]](), list[tuple[int, NotAnEnsembleError]]()
    for count, i, dim in axes:
        if (site.operands[i], Axis(dim)) in seen or len(failures) == _MOST_CANDIDATES:
            continue
        members = Members(site, count)
        try:
            members.find({i: Axis(dim)})
            size = Work(members, policy).tile_size()
            _check_stopping(computation, members)
        except NotAnEnsembleError as error:
            failures.append((len(members.axes), error))
            seen.update(members.axes.items())
        else:
            return members, size
    raise max(failures, key=lambda failure: failure[0])[1]


def _site_of(loop: Node) -> Site:
    callees = [each for callee in loop.callees for each in callee.call_graph()]
    if loop.has_effects or any(x.op is Op.HOST_CALL for callee in callees for x in callee.nodes):
        raise NotAnEnsembleError("it calls the host, or has side effects")
    return Site(loop)


def _check_stopping(computation: Computation, members: Members) -> None:
    loop = members.site.node
    check_stopping(members, members.site, loop.operands, [x.attrs["index"] for x in computation.users[loop]])
