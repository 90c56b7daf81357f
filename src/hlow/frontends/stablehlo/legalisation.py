"""Legalisation of StableHLO to HLO: a handler for each op. One that differs only in spelling needs no code."""

from __future__ import annotations

from collections.abc import Callable

from hlow.decompositions import base_two
from hlow.frontends.stablehlo import arrays, chlo, communication, custom_calls, dots, manual, regions
from hlow.frontends.stablehlo.importer import Handler, Site
from hlow.ir import Node, Op, build
from hlow.ir.attributes import Kind
from hlow.ir.shape_inference import checks

_SIMPLE_KINDS = {Kind.INT, Kind.FLOAT, Kind.BOOL, Kind.WORD, Kind.STRING, Kind.INTS, Kind.GROUPS}
_ONLY_IN_HLO = {Op.BITCAST, Op.COPY, Op.ADD_DEPENDENCY, Op.OPT_BARRIER, Op.RNG_GET_AND_UPDATE_STATE}


def _alike(op: Op) -> Handler:
    return lambda site: site.translate(op, *site.operands)


def _tuple_element(site: Site) -> Node:
    index = site.as_ints(site.unnamed(0, "index", (list, int)), "index")
    if len(index) != 1:
        raise site.malformed("index")
    return site.translate(Op.GET_TUPLE_ELEMENT, *site.operands, index=index[0])


def _barrier(site: Site) -> list[Node]:
    return build.elements(site.emit(Op.OPT_BARRIER, build.tuple_of(site.operands)))


def _decomposed(decomposition: Callable[[Node], Node]) -> Handler:
    def convert(site: Site) -> Node:
        (x,) = site.arrays(1)
        checks.kind(x.shape, "fc")
        return decomposition(x)

    return convert


def _unchanged(site: Site) -> list[Node]:
    return site.operands


_SAME = [
    op
    for op in Op
    if not op.row.own and op not in _ONLY_IN_HLO and all(a.kind in _SIMPLE_KINDS for a in op.row.attrs.values())
]
HANDLERS: dict[str, Handler] = {
    **{f"stablehlo.{op.text.replace('-', '_')}": _alike(op) for op in _SAME},
    "stablehlo.create_token": _alike(Op.AFTER_ALL),
    "stablehlo.get_tuple_element": _tuple_element,
    "stablehlo.optimization_barrier": _barrier,
    "stablehlo.exp2": _decomposed(base_two.exp2),
    "stablehlo.log2": _decomposed(base_two.log2),
    "stablehlo.async_done": _unchanged,
    **manual.HANDLERS,
    **arrays.HANDLERS,
    **dots.HANDLERS,
    **regions.HANDLERS,
    **custom_calls.HANDLERS,
    **communication.HANDLERS,
    **chlo.HANDLERS,
}
# MHLO is StableHLO's ancestor, and JAX still emits a few of its ops.
HANDLERS |= {name.replace("stablehlo.", "mhlo."): handler for name, handler in HANDLERS.items()}
HANDLERS["mhlo.copy"] = _alike(Op.COPY)
