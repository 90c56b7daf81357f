"""Dots, and the deprecated einsums."""

from __future__ import annotations

import re
from typing import Any

from hlow.errors import ShapeError
from hlow.frontends.patterns import regex
from hlow.frontends.stablehlo.arrays import precision_of
from hlow.frontends.stablehlo.importer import Handler, Site
from hlow.ir import Node, Op, build

_EINSUM = regex(r"([A-Za-z]*)(?:,([A-Za-z]*))?->([A-Za-z]*)")


def _dot(site: Site, *operands: Node, op: Op = Op.DOT, **attrs: Any) -> Node:
    for role, pretty in (("batch", "batching_dims"), ("contracting", "contracting_dims")):
        sides = site.get(pretty, list, None)
        if sides is not None:
            if len(sides) != 2:
                raise site.malformed(pretty)
            attrs[f"lhs_{role}_dims"], attrs[f"rhs_{role}_dims"] = (site.as_ints(side, pretty) for side in sides)
    if op is Op.DOT:
        attrs["algorithm"] = _algorithm(site.get("algorithm", dict, {}))
    return site.translate(op, *operands, operand_precision=precision_of(site), **attrs)


def _algorithm(fields: dict[str, Any]) -> str:
    """XLA's name for a dot's algorithm, such as dot_bf16_bf16_f32_x3."""
    if not fields:
        return ""
    lhs, rhs, total = (
        str(fields.get(f"{part}_type")).lower() for part in ("lhs_precision", "rhs_precision", "accumulation")
    )
    if lhs.startswith("f8"):
        is_fast = fields.get("allow_imprecise_accumulation") is True
        return "dot_any_f8_any_f8_f32_fast_accum" if is_fast else "dot_any_f8_any_f8_f32"
    passes = fields.get("num_primitive_operations", 1)
    return re.sub(r"\W", "", f"dot_{lhs}_{rhs}_{total}" + (f"_x{passes}" if passes != 1 else ""))


def _plain_dot(site: Site) -> Node:
    x, y = site.arrays(2)
    return _dot(site, x, y, lhs_contracting_dims=(x.shape.rank - 1,), rhs_contracting_dims=(0,))


def _einsum(site: Site) -> Node:
    found = _EINSUM.fullmatch((site.get("config", str, "") or site.get("einsum_config", str)).replace(" ", ""))
    if not found:
        raise ShapeError('expected a formula such as "ab,bc->ac"')
    left, right, out = found[1], found[2] or "", found[3]
    x, y = site.arrays(2) if found[2] is not None else (site.arrays(1)[0], build.constant(1, site.shape.dtype))
    x, left = _summed(x, left, right + out)
    y, right = _summed(y, right, left + out)
    batch = [label for label in left if label in right and label in out]
    contracted = [label for label in left if label in right and label not in out]
    order = batch + [label for label in left + right if label not in batch + contracted]
    if sorted(order) != sorted(out):
        raise ShapeError(f"the result's labels, {out}, must each be an operand's, once")
    sizes = dict(zip(left + right, x.dims + y.dims))
    axes = {
        f"{side}_{role}_dims": tuple(map(labels.index, shared))
        for side, labels in (("lhs", left), ("rhs", right))
        for role, shared in (("batch", batch), ("contracting", contracted))
    }
    dot = site.emit(Op.DOT, x, y, shape=site.shape.with_dims(sizes[label] for label in order), **axes)
    return build.transpose(dot, map(order.index, out))


def _summed(x: Node, labels: str, needed: str) -> tuple[Node, str]:
    """Take the diagonal where a label repeats, and sum the axes that nothing else names."""
    if len(labels) != x.shape.rank or any(x.dims[labels.index(label)] != n for label, n in zip(labels, x.dims)):
        raise ShapeError(f"the labels {labels} do not match {x.type}")
    summed = [d for d, label in enumerate(labels) if label not in needed or labels.index(label) != d]
    for d in summed:
        if (first := labels.index(labels[d])) != d:
            x = build.select(build.iota(x.dims, d).eq(build.iota(x.dims, first)), x, 0)
    kept = "".join(label for d, label in enumerate(labels) if d not in summed)
    return build.reduce(Op.ADD, x, summed) if summed else x, kept


HANDLERS: dict[str, Handler] = {
    "stablehlo.dot_general": lambda site: _dot(site, *site.operands),
    "stablehlo.dot": _plain_dot,
    "stablehlo.einsum": _einsum,
    "stablehlo.unary_einsum": _einsum,
    "chlo.ragged_dot": lambda site: _dot(site, *site.operands, op=Op.RAGGED_DOT),
}
