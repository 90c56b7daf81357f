"""Legalisation of CHLO's ops, and of the composites that stand for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from hlow.errors import ShapeError, counted
from hlow.frontends.stablehlo.arrays import broadcast_to
from hlow.frontends.stablehlo.importer import Handler, Site
from hlow.frontends.stablehlo.regions import call
from hlow.ir import Node, Op, build, make
from hlow.ir.ops import BY_TEXT
from hlow.ir.shape_inference import checks

# The ops that HLO lacks, with the count and kinds of their operands.
_DECOMPOSED = dict.fromkeys(["bessel_i1e", "digamma", "erf_inv", "erfc", "lgamma"], (1, "f"))
_DECOMPOSED |= dict.fromkeys(["is_inf", "is_neg_inf", "is_pos_inf"], (1, "f"))
_DECOMPOSED |= dict.fromkeys(["next_after", "polygamma", "zeta"], (2, "f"))
_DECOMPOSED |= {"_asin_acos_kernel": (1, "c"), "atan": (1, "fc"), "conj": (1, "sufc"), "square": (1, "sufc")}
_IN_HLO = ["acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "mulhi", "sinh", "tan"]
_BROADCASTING = """
    add and atan2 complex divide maximum minimum multiply next_after or polygamma power remainder select
    shift_left shift_right_arithmetic shift_right_logical subtract xor zeta
"""


def _elementwise(name: str, *operands: Node) -> Node:
    if name not in _DECOMPOSED:
        return make(BY_TEXT[name.replace("_", "-")], *operands)
    from hlow.decompositions.chlo import DECOMPOSITIONS  # few programs need them

    count, kinds = _DECOMPOSED[name]
    if len(operands) != count:
        raise ShapeError(f"expected {counted(count, 'operand')}, not {len(operands)}")
    checks.kind(operands[0].shape, kinds)
    checks.same(*(x.type for x in operands))
    return DECOMPOSITIONS[name](*operands)


def _applying(name: str, operands: Callable[[Site], list[Node]], site: Site) -> Node:
    return _elementwise(name, *operands(site))


def _broadcast_together(site: Site) -> list[Node]:
    """NumPy's rule, unless the op says which axes the operand of lower rank has."""
    rank = max((x.shape.rank for x in site.arrays()), default=0)
    given = site.ints("broadcast_dimensions", None)
    placed = [
        (x, given if given is not None and x.shape.rank < rank else tuple(range(rank - x.shape.rank, rank)))
        for x in site.operands
    ]
    stretched = {d: n for x, axes in placed for d, n in zip(axes, x.dims) if n != 1}
    dims = [stretched.get(d, 1) for d in range(rank)]
    return [broadcast_to(x, x.shape.with_dims(dims), axes) for x, axes in placed]


def _broadcast_compare(site: Site) -> Node:
    total = site.get("compare_type", str, "") == "TOTALORDER"
    return site.translate(Op.COMPARE, *_broadcast_together(site), type="TOTALORDER" if total else "")


def _constant_like(site: Site) -> Node:
    (x,) = site.arrays(1)
    if x.dtype.kind in "fc":
        return build.full(x.shape, site.number("value"))
    value = site.get("value", int if x.dtype.is_integer else (bool, int))
    if not x.dtype.min <= value <= x.dtype.max:
        raise ShapeError(f"the value is out of range for {x.dtype}", attr="value")
    return build.full(x.shape, value)


def _composite(site: Site) -> Node | Sequence[Node]:
    name = site.unnamed(0, "name", str)
    if name in _ELEMENTWISE or (name == "chlo.top_k" and "k" in site.attrs):
        return HANDLERS[name](site)
    return call(site, site.get("decomposition", str))


_ELEMENTWISE: dict[str, Handler] = {
    f"chlo.{name}": partial(_applying, name, Site.arrays) for name in [*_IN_HLO, *_DECOMPOSED]
}
HANDLERS: dict[str, Handler] = {
    **_ELEMENTWISE,
    **{f"chlo.broadcast_{name}": partial(_applying, name, _broadcast_together) for name in _BROADCASTING.split()},
    "chlo.broadcast_compare": _broadcast_compare,
    "chlo.constant_like": _constant_like,
    "chlo.top_k": lambda site: site.translate(Op.TOPK, *site.operands),
    "stablehlo.composite": _composite,
}
