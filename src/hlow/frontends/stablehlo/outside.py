"""Ops that reach outside the program: custom calls, feeds, collectives, and the checks in StableHLO's tests."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.errors import ShapeError, UnsupportedError
from hlow.frontends.stablehlo.arrays import constant_of
from hlow.frontends.stablehlo.regions import function_for
from hlow.frontends.stablehlo.site import Handler, Site
from hlow.frontends.stablehlo.symbolic import CUSTOM_CALLS
from hlow.ir import AnyShape, Dims, Node, Op, Shape, TupleShape, build
from hlow.ir.attributes import API_VERSIONS, Alias, Config
from hlow.ir.shapes import tuple_unless_one


def _custom_call(site: Site) -> Node | Sequence[Node]:
    target = site.unnamed(0, "call_target_name", str)
    if target in CUSTOM_CALLS:
        return CUSTOM_CALLS[target](site)
    operands, results = _with_result_sizes(site)
    config = site.get("mhlo.backend_config", Config, None) or site.get("backend_config", (str, Config), "")
    if target == "mhlo.topk":
        config = site.get("mhlo.attributes", Config, config)
    elif target == "stablehlo.dynamic_approx_top_k":  # its last operand is k, which the results' sizes now hold
        target, operands = "ApproxTopK", operands[:-1]
    version = 4 if isinstance(config, Config) else site.get("api_version", int, 1)
    if not 0 <= version < len(API_VERSIONS):
        raise ShapeError(f"there is no API version {version}", attr="api_version")
    if len(results) == 1 and isinstance(results[0], TupleShape):
        result: AnyShape = TupleShape(_laid_out(site, "result_layouts", results[0].elements) or results[0].elements)
    else:
        result = tuple_unless_one(_laid_out(site, "result_layouts", results) or results)
    written = [x.type for x in site.operands]
    return site.translate(
        Op.CUSTOM_CALL,
        *operands,
        shape=result,
        custom_call_target=target,
        # A check that was dropped as dead code would pass.
        custom_call_has_side_effect=site.get("has_side_effect", bool, False) or target.startswith("check."),
        operand_layout_constraints=_laid_out(site, "operand_layouts", written)[: len(operands)],
        output_to_operand_aliasing=[_alias(site, each) for each in site.get("output_operand_aliases", list, ())],
        called_computations=[_callee(site, name) for name in site.get("called_computations", list, ())],
        api_version=API_VERSIONS[version],
        backend_config=config,
        window=(),
        dim_labels=None,
        operand_precision=(),
    )


def _with_result_sizes(site: Site) -> tuple[list[Node], list[AnyShape]]:
    """Where results have symbolic sizes, the last operands give them."""
    places, results = site.ints("indices_of_shape_operands", ()), list(site.op.types)
    if not places:
        return site.operands, results
    count, shapes = len(site.arrays()) - len(places), list(site.type.leaves())
    if count < 0 or places != tuple(range(count, len(site.operands))) or len(shapes) != len(places):
        raise ShapeError("expected the last operands to be the shape of each result", attr="indices_of_shape_operands")
    results = [site.sized(shape, site.known(x, "a shape")) for shape, x in zip(shapes, site.operands[count:])]
    return site.operands[:count], results


def _laid_out(site: Site, name: str, shapes: Sequence[AnyShape]) -> tuple[AnyShape, ...]:
    layouts = [site.as_ints(each, name) for each in site.get(name, list, ())]
    if layouts and len(layouts) != len(shapes):
        raise ShapeError(f"expected {len(shapes)} layouts, not {len(layouts)}", attr=name)
    return tuple(_with_layout(shape, layout, name) for shape, layout in zip(shapes, layouts))


def _with_layout(shape: AnyShape, layout: Dims, attr: str) -> Shape:
    if not isinstance(shape, Shape) or sorted(layout) != list(range(shape.rank)):
        raise ShapeError(f"{list(layout)} is not a layout of {shape}", attr=attr)
    return Shape(shape.dtype, shape.dims, layout, shape.dynamic)


def _alias(site: Site, fields: object) -> Alias:
    name = "output_operand_aliases"
    if not isinstance(fields, dict) or not isinstance(operand := fields.get("operand_index"), int):
        raise site.malformed(name)
    output, path = (site.as_ints(fields.get(f"{side}_tuple_indices", []), name) for side in ("output", "operand"))
    return Alias(output, operand, path)


def _callee(site: Site, name: object) -> object:
    arguments = site.scope.program.body_of(str(name), site.origin.span).arguments
    return function_for(site, str(name), [build.parameter(i, each.type) for i, each in enumerate(arguments)])


def _check(site: Site) -> Node:
    """`check.expect_eq_const x, c` becomes a custom call of `check.expect_eq` on both."""
    operands = [*site.operands, constant_of(site)] if site.op.name.endswith("_const") else site.operands
    defaults = _CHECKS[site.op.name.removesuffix("_const")]
    items = tuple((name, site.get(name, (int, float), default)) for name, default in defaults.items())
    text = ", ".join(
        f"{name} = {value:.17e}" if isinstance(value, float) else f"{name} = {value}" for name, value in items
    )
    return site.emit(
        Op.CUSTOM_CALL,
        *operands,
        shape=TupleShape(()),
        custom_call_target=site.op.name.removesuffix("_const"),
        custom_call_has_side_effect=True,
        api_version=API_VERSIONS[-1],
        backend_config=Config(f"{{{text}}}", items),
    )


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


_CHECKS: dict[str, dict[str, float]] = {
    "check.expect_eq": {},
    "check.expect_almost_eq": {"tolerance": 0.0001},
    "check.expect_close": {"min_ulp_difference": 0, "max_ulp_difference": 1},
}
HANDLERS: dict[str, Handler] = {
    **{name + suffix: _check for name in _CHECKS for suffix in ("", "_const")},
    "stablehlo.custom_call": _custom_call,
    "stablehlo.infeed": _infeed,
    "stablehlo.outfeed": _outfeed,
    "stablehlo.all_to_all": _all_to_all,
    "stablehlo.collective_broadcast": _collective_broadcast,
    "stablehlo.cross-replica-sum": _cross_replica_sum,
}
