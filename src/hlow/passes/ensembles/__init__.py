"""Ensembles: a loop whose members never mix, as `vmap` makes, becomes a loop over tiles of them around the whole of it.

Before:
    loop (1000 trips) { x = f32[64,2] step(x) }
After:
    loop (4 tiles) { t = f32[2,16] take(x); loop (1000 trips) { t = step(t) }; put(t) }

XLA has no counterpart. The trips over tiles are independent, which `buffers.stacking` finds for itself.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from hlow.ir import Computation, Node, Op, Origin, build
from hlow.ir.rewrite import map_callees, rebuild
from hlow.ir.subgraphs import replace_uses
from hlow.passes.ensembles.lanes import Tiling
from hlow.passes.ensembles.members import CONTROL, Members, NotAnEnsembleError, Site
from hlow.passes.ensembles.regions import Region
from hlow.passes.ensembles.settling import settled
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
    # By identity: a loop keeps its origin when its operands are replaced.
    refused, made = dict[int, Origin | None](), dict[int, Origin | None]()
    pending = list(reversed(computation.nodes))
    while pending:
        if (loop := pending.pop()).op is not Op.LOOP or id(loop.origin) in refused or id(loop.origin) in made:
            continue
        try:
            new, replacements = _tiled(computation, loop, policy)
        except NotAnEnsembleError as error:
            loop.origin = noted(loop, f"not tiled: {error}")
            refused[id(loop.origin)] = loop.origin
        else:
            made[id(new.origin)] = new.origin
            computation = replace_uses(computation, replacements)
            pending = list(reversed(computation.nodes))

    def within(old: Node, node: Node) -> Node:
        is_open = node.op in CONTROL and id(node.origin) not in made
        return map_callees(node, lambda callee: _tile_loops(callee, policy)) if is_open else node

    return rebuild(computation, within)


def _tiled(computation: Computation, loop: Node, policy: TilePolicy) -> tuple[Node, dict[Node, Node]]:
    """A new loop, and what replaces the old one's results and any others."""
    used = _used(computation, loop)
    if found := settled(loop):
        with suppress(NotAnEnsembleError):
            members, size = _best_axis(found.inner, found.operands, used, policy)
            if Work(members, policy).outweighs_state():
                body = found.outer.attrs["body"]
                body = replace_uses(body, _tiled_region(body, members, size, policy)[1])
                outer = found.outer.with_attrs(body=body)
                outer.origin = noted(loop, "a trip at a time, until its members no longer mix")
                return outer, {x: build.element(outer, x.attrs["index"]) for x in computation.users[loop]}
    return _tiled_region(computation, *_best_axis(loop, loop.operands, used, policy), policy)


def _tiled_region(
    computation: Computation, members: Members, size: int, policy: TilePolicy
) -> tuple[Node, dict[Node, Node]]:
    def prove(later: Node, given: dict[int, Axis]) -> Members | None:
        with suppress(NotAnEnsembleError):
            found = Members(_site_of(later), members.count)
            found.find(given)
            check_stopping(found, later.operands, _used(computation, later))
            return found if Work(found, policy).suits(size) else None
        return None

    return tiled(Region(computation, members, prove), Tiling(members.count, size))


def _best_axis(loop: Node, operands: Sequence[Node], used: list[int], policy: TilePolicy) -> tuple[Members, int]:
    """An axis of the state that will do, and a tile's size. The likeliest is one that most operands have."""
    state = enumerate(loop.operands[: len(loop.attrs["body"].results)])
    lengths = Counter(n for x in loop.operands for n in set(x.dims))
    axes = [(n, i, d) for i, x in state for d, n in enumerate(x.dims) if n > 1]
    if not axes:
        raise NotAnEnsembleError("its state is all scalars")
    site, seen, failures = _site_of(loop), set[tuple[object, Axis]](), list[tuple[int, NotAnEnsembleError]]()
    for count, i, dim in sorted(axes, key=lambda each: (-lengths[each[0]], -each[0])):
        if (site.operands[i], Axis(dim)) in seen or len(failures) == _MOST_CANDIDATES:
            continue
        members = Members(site, count)
        try:
            members.find({i: Axis(dim)})
            size = Work(members, policy).tile_size()
            if size == count and any(count < longer for longer, _ in failures):
                continue  # one tile has no use for threads, and loops inside may tile the longer axis
            check_stopping(members, operands, used)
        except NotAnEnsembleError as error:
            failures.append((count, error))
            seen.update(members.axes.items())
        else:
            return members, size
    raise failures[0][1]


def _site_of(loop: Node) -> Site:
    callees = [each for callee in loop.callees for each in callee.call_graph()]
    if loop.has_effects or any(x.op is Op.HOST_CALL for callee in callees for x in callee.nodes):
        raise NotAnEnsembleError("it calls the host, or has side effects")
    return Site(loop)


def _used(computation: Computation, loop: Node) -> list[int]:
    return [x.attrs["index"] for x in computation.users[loop]]
