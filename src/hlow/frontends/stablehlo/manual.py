"""Shardy's ops. A manual computation (shard_map) is inlined, between the custom calls that XLA marks its edges with."""

from __future__ import annotations

from hlow.frontends.shardy import entering, leaving
from hlow.frontends.stablehlo.importer import Handler, Site
from hlow.ir import Node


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
    operands = [entering(x, written, outer, inner) for x, written in zip(site.operands, taken)]
    meshes.manual = inner
    results = site.scope.inline(site.regions(1)[0], operands)
    meshes.manual = outer
    given = meshes.read_for(site.attrs.get("out_shardings"), results, span)
    return [leaving(x, written, outer, inner) for x, written in zip(results, given)]


_RESHARDS = "sharding_constraint reshard all_reduce reduce_scatter sharded_to_unreduced replicated_to_unreduced"
HANDLERS: dict[str, Handler] = {
    **{f"sdy.{name}": _constraint for name in _RESHARDS.split()},
    "sdy.manual_computation": _manual_computation,
    "sdy.named_computation": _inlined,
    # These only steer Shardy's own propagation.
    "sdy.propagation_barrier": lambda site: site.operands,
    "sdy.sharding_group": lambda site: [],
}
