"""Infeed, outfeed and the collectives whose StableHLO form is not quite HLO's."""

from __future__ import annotations

from hlow.errors import ShapeError, UnsupportedError
from hlow.frontends.stablehlo.importer import Handler, Site
from hlow.ir import Node, Op, TupleShape, build


def _infeed(site: Site) -> list[Node]:
    *data, token = site.op.types or [TupleShape(())]
    pair = site.translate(Op.INFEED, *site.operands, shape=TupleShape((TupleShape(tuple(data)), token)))
    return [*build.elements(build.element(pair, 0)), build.element(pair, 1)]


def _outfeed(site: Site) -> Node:
    return site.translate(Op.OUTFEED, build.tuple_of(site.operands[:-1]), *site.operands[-1:])


def _all_to_all(site: Site) -> list[Node]:
    """HLO's exchange leaves the pieces along the axis that was split, so they are then moved to the other."""
    split, joined, count = (site.get(name, int) for name in ("split_dimension", "concat_dimension", "split_count"))
    results = []
    for x in site.arrays():
        if not 0 <= split < x.shape.rank or not 0 <= joined < x.shape.rank or count < 1 or x.dims[split] % count:
            raise ShapeError(f"{x.type} cannot be split in {count} along axis {split}, and joined along axis {joined}")
        exchanged = site.translate(Op.ALL_TO_ALL, x, shape=x.type, dimensions=(split,))
        dims = [n // count if d == split else n for d, n in enumerate(x.dims)]
        pieces = build.reshape(exchanged, [*dims[:split], count, *dims[split:]])
        order = [d for d in range(len(dims) + 1) if d != split]
        order.insert(joined, split)
        dims[joined] *= count
        results.append(build.reshape(build.transpose(pieces, order), dims))
    return results


def _collective_broadcast(site: Site) -> Node:
    if site.get("has_dynamic_root", bool, False):
        raise UnsupportedError(f"{site.op.name} with a dynamic root is not supported", site.span_of("has_dynamic_root"))
    return site.translate(Op.COLLECTIVE_BROADCAST, *site.operands)


def _cross_replica_sum(site: Site) -> Node:
    (x,) = site.arrays(1)
    return site.translate(Op.ALL_REDUCE, x, to_apply=build.combiner(Op.ADD, x.dtype))


HANDLERS: dict[str, Handler] = {
    "stablehlo.infeed": _infeed,
    "stablehlo.outfeed": _outfeed,
    "stablehlo.all_to_all": _all_to_all,
    "stablehlo.collective_broadcast": _collective_broadcast,
    "stablehlo.cross-replica-sum": _cross_replica_sum,
}
