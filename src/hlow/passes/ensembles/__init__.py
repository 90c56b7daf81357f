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
from hlow.ir.graph import post_order
from hlow.ir.rewrite import map_callees, rebuild
from hlow.ir.subgraphs import replace_uses
from hlow.passes.ensembles.distribution import Distribution, carried_state
from hlow.passes.ensembles.lanes import Tiling
from hlow.passes.ensembles.members import CONTROL, Members, MixingError, NotAnEnsembleError, Site
from hlow.passes.ensembles.regions import Region
from hlow.passes.ensembles.settling import settled
from hlow.passes.ensembles.sizing import TilePolicy, Work, frees_trips
from hlow.passes.ensembles.stopping import check_stopping
from hlow.passes.ensembles.ties import Axis
from hlow.passes.ensembles.tiles import noted, tiled
from hlow.passes.simplify import simplify

_MOST_CANDIDATES = 8

_Change = tuple[Node, dict[Node, Node]]  # a new loop that needs no more work, and what replaces some values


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
            change: _Change | None = _tiled(computation, loop, policy)
        except NotAnEnsembleError as error:
            if not (change := _accumulated_apart(computation, loop, policy)):
                loop.origin = noted(loop, f"not tiled: {error}")
                refused[id(loop.origin)] = loop.origin
        if change:
            new, replacements = change
            made[id(new.origin)] = new.origin
            computation = replace_uses(computation, replacements)
            pending = list(reversed(computation.nodes))

    def within(old: Node, node: Node) -> Node:
        is_open = node.op in CONTROL and id(node.origin) not in made
        inner = policy._replace(is_nested=True) if node.op is Op.LOOP else policy
        return map_callees(node, lambda callee: _tile_loops(callee, inner)) if is_open else node

    return rebuild(computation, within)


def _tiled(computation: Computation, loop: Node, policy: TilePolicy) -> _Change:
    used = _used(computation, loop)
    if found := settled(loop):
        with suppress(NotAnEnsembleError):
            work, size = _best_axis(found.inner, found.operands, used, policy)
            if work.outweighs_state():
                body = found.outer.attrs["body"]
                body = replace_uses(body, _tiled_region(body, work, size, policy)[1])
                outer = found.outer.with_attrs(body=body)
                outer.origin = noted(loop, "a trip at a time, until its members no longer mix")
                return outer, {x: build.element(outer, x.attrs["index"]) for x in computation.users[loop]}
    return _tiled_region(computation, *_best_axis(loop, loop.operands, used, policy), policy)


def _tiled_region(computation: Computation, first: Work, size: int, policy: TilePolicy) -> _Change:
    """A later loop may enlarge the tiles, as a gradient's does to have fewer partial sums."""
    members, works = first.members, [first]

    def prove(later: Node, given: dict[int, Axis]) -> Members | None:
        nonlocal size
        with suppress(NotAnEnsembleError):
            found = Members(_site_of(later), members.count)
            found.find(given)
            check_stopping(found, later.operands, _used(computation, later))
            work = Work(found, policy)
            wanted = size if work.suits(size) else max(size, work.tile_size())
            if all(each.suits(wanted) for each in [*works, work]):
                size = wanted
                works.append(work)
                return found
        return None

    region = Region(computation, members, prove)
    for loop, each in region.loops.items():
        if each.stacked_sums() is None:
            return _distributed(computation, Distribution(loop, cuts=each.sums))
    return tiled(region, Tiling(members.count, size))


def _accumulated_apart(computation: Computation, loop: Node, policy: TilePolicy) -> _Change | None:
    """For trips that are independent but for an accumulator, as those of the gradient of a `lax.map` are."""
    if loop.attrs["trip_count"] < 2 or _calls_host(loop) or not (state := carried_state(loop.attrs["body"])):
        return None
    distribution = Distribution(loop, state)
    return _distributed(computation, distribution) if frees_trips(distribution, policy) else None


def _distributed(computation: Computation, distribution: Distribution) -> _Change:
    """The first of the two loops has yet to be tried."""
    second, results = distribution.loops()
    second.origin = noted(second, "it accumulates, in order, what the loop before it has stacked")
    return second, {x: results[x.attrs["index"]] for x in computation.users[distribution.loop]}


def _best_axis(loop: Node, operands: Sequence[Node], used: list[int], policy: TilePolicy) -> tuple[Work, int]:
    """An axis of the state that will do, and a tile's size. The likeliest is one that most operands have."""
    state = enumerate(loop.operands[: len(loop.attrs["body"].results)])
    lengths = Counter(n for x in loop.operands for n in set(x.dims))
    axes = [(n, i, d) for i, x in state for d, n in enumerate(x.dims) if n > 1]
    if not axes:
        raise NotAnEnsembleError("its state is all scalars")
    site, seen = _site_of(loop), set[tuple[object, Axis]]()
    failures: list[tuple[int, NotAnEnsembleError]] = []
    few: tuple[Work, int] | None = None  # members that go alone, as they would not fill two vectors
    for count, i, dim in sorted(axes, key=lambda each: (-lengths[each[0]], -each[0])):
        if (site.operands[i], Axis(dim)) in seen or len(failures) == _MOST_CANDIDATES:
            continue
        if few and count <= few[0].lanes:
            continue
        members = Members(site, count)
        try:
            members.find({i: Axis(dim)})
            work = Work(members, policy)
            size = work.tile_size()
            if size == count and any(count < longer for longer, _ in failures):
                continue  # one tile has no use for threads, and loops inside may tile the longer axis
            check_stopping(members, operands, used)
        except NotAnEnsembleError as error:
            failures.append((count, error.with_traceback(None)))  # or this frame and the error keep each other alive
            seen.update(members.axes.items())
        else:
            if size == count or count > work.lanes:
                return work, size
            few = work, size
    if few:
        return few
    # The likeliest axis may be a member's own, and then the longest that does not mix says more.
    apart = sorted((each for each in failures if not isinstance(each[1], MixingError)), key=lambda each: -each[0])
    told = dict.fromkeys([failures[0], *apart[:1]])
    raise NotAnEnsembleError("; ".join(f"along an axis of {count}, {error}" for count, error in told))


def _site_of(loop: Node) -> Site:
    if _calls_host(loop):
        raise NotAnEnsembleError("it calls the host, or has side effects")
    return Site(loop)


def _calls_host(node: Node) -> bool:
    """But for a pure call in a branch that is given only constants. That is there to raise, as `eqx.error_if`'s is."""

    def may_repeat(call: Node) -> bool:
        return node.op is Op.SWITCH and all(x.op is not Op.PARAMETER for x in post_order([call]))

    inside = (x for callee in node.callees for x in callee.callers)
    return node.has_effects or any(not may_repeat(x) if x.op is Op.HOST_CALL else _calls_host(x) for x in inside)


def _used(computation: Computation, loop: Node) -> list[int]:
    return [x.attrs["index"] for x in computation.users[loop]]
