"""Shardy's ops. A manual computation (shard_map) is inlined, between the custom calls that XLA marks its edges with."""

from __future__ import annotations

from hlow.errors import ShapeError
from hlow.frontends import shardings
from hlow.frontends.stablehlo.importer import Handler, Site
from hlow.frontends.stablehlo.shardy import Written
from hlow.ir import Node
from hlow.ir.limits import checked_shape
from hlow.ir.sharding import FULL_TO_SHARD, SHARD_TO_FULL, MeshAxis, Sharding


def _inlined(site: Site) -> list[Node]:
    return site.scope.inline(site.regions(1)[0], site.operands)


def _constraint(site: Site) -> list[Node]:
    meshes = site.importer.meshes
    if not meshes.has_free_axes:
        return site.operands
    given = site.attrs.get("out_sharding") or site.attrs.get("sharding") or site.attrs.get("", [""])[0]
    (written,) = meshes.read_for(given, site.arrays(1) if not site.type.holds_token else site.operands, site.span)
    return [meshes.constraint(site.operands[0], written)]


def _manual_computation(site: Site) -> list[Node]:
    meshes, span = site.importer.meshes, site.span
    if not meshes.partitioning.is_automatic:
        return _inlined(site)
    taken = meshes.read_for(site.attrs.get("in_shardings"), site.operands, span)
    given = meshes.read(site.attrs.get("out_shardings"), span)
    outer, inner = meshes.manual, meshes.with_manual(site.attrs.get("manual_axes"), taken + given, span)
    operands = [_entering(x, written, outer, inner) for x, written in zip(site.operands, taken)]
    meshes.manual = inner
    results = site.scope.inline(site.regions(1)[0], operands)
    meshes.manual = outer
    given = meshes.read_for(site.attrs.get("out_shardings"), results, span)
    return [_leaving(x, written, outer, inner) for x, written in zip(results, given)]


def _entering(x: Node, written: Written, outer: MeshAxis, inner: MeshAxis) -> Node:
    if x.type.holds_token:
        return x
    parts = _manual_parts(written, outer, inner)
    if any(n % count for n, count in zip(x.dims, parts)):
        raise ShapeError(f"{x.type} cannot be split evenly in {parts} parts")
    shape = x.shape.with_dims(n // count for n, count in zip(x.dims, parts))
    outside, inside = _sides(written, shape.dims, outer, inner)
    return shardings.marked(FULL_TO_SHARD, shardings.constrained(x, outside), shape, inside)


def _leaving(x: Node, written: Written, outer: MeshAxis, inner: MeshAxis) -> Node:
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


_RESHARDS = "sharding_constraint reshard all_reduce reduce_scatter sharded_to_unreduced replicated_to_unreduced"
HANDLERS: dict[str, Handler] = {
    **{f"sdy.{name}": _constraint for name in _RESHARDS.split()},
    "sdy.manual_computation": _manual_computation,
    "sdy.named_computation": _inlined,
    # These only steer Shardy's own propagation.
    "sdy.propagation_barrier": lambda site: site.operands,
    "sdy.sharding_group": lambda site: [],
}
