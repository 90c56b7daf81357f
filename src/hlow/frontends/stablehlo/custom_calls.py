"""Custom calls, among them JAX's for symbolic sizes and the checks in StableHLO's tests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlow.errors import ArgumentError, ShapeError
from hlow.frontends.patterns import regex
from hlow.frontends.shardings import read_shardings
from hlow.frontends.stablehlo.arrays import constant_of, rng_bits
from hlow.frontends.stablehlo.importer import Handler, Site
from hlow.frontends.stablehlo.regions import function_for
from hlow.ir import AnyShape, Dims, Node, Op, Shape, TupleShape, build
from hlow.ir.attributes import API_VERSIONS, Alias, Config, WindowAxis
from hlow.ir.shapes import tuple_unless_one
from hlow.ir.sharding import MARKS

_PLACEHOLDER = regex(r"\{([0-9]{1,3})\}")


def _custom_call(site: Site) -> Node | Sequence[Node]:
    target = site.unnamed(0, "call_target_name", str)
    if target in _SYMBOLIC:
        return _SYMBOLIC[target](site)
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
    call = site.translate(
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
        **_partitioning_of(site, target, result),
    )
    if call.attrs["sharding"] or not site.importer.meshes.has_free_axes:
        return call
    return site.importer.meshes.constrained(
        [call] if len(results) == 1 else build.elements(call), site.attrs, site.span
    )


def _partitioning_of(site: Site, target: str, result: AnyShape) -> dict[str, Any]:
    """The attributes that the partitioner reads."""
    meshes = site.importer.meshes
    if not meshes.partitioning.is_automatic:
        return {"sharding": None, "num_batch_dims": 0}
    sharding = meshes.only_device(site.attrs, site.span)
    if target in MARKS and isinstance(result, Shape) and "mhlo.sharding" in site.attrs:
        (sharding,) = read_shardings(str(site.attrs["mhlo.sharding"]), [result], meshes.count, site.span)
    notes = site.attrs.get("mhlo.frontend_attributes")
    batch = str(notes.get("num_batch_dims", "")) if isinstance(notes, dict) else ""
    return {"sharding": sharding, "num_batch_dims": int(batch) if batch.isdecimal() else 0}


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
    if isinstance(shape, Shape) and not layout:  # a future has none
        return shape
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
    arguments = site.importer.body_of(str(name), site.span).arguments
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


def _shape_assertion(site: Site) -> list[Node]:
    if not site.arrays() or site.operands[0].dims or site.operands[0].dtype.kind != "p":
        raise ShapeError("a shape assertion needs a pred[] to assert")
    holds, *sizes = site.operands
    if site.known(build.select(holds, build.constant(1), 0), "the assertion") == (0,):
        values = {str(i): str(site.known(x, "a size", 1)[0]) for i, x in enumerate(sizes)}
        message = _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), site.get("error_message", str, ""))
        raise ArgumentError(message or "the arguments' shapes fail one of the program's assertions")
    return []


def _top_k(site: Site) -> Node:
    x, k = site.arrays(2)
    return site.translate(Op.TOPK, x, k=site.known(k, "k", 1)[0])


def _rng_bits(site: Site) -> Node:
    state, sizes = site.arrays(2)
    return rng_bits(site, state, site.known(sizes, "the sizes"))


def _reduce_window(site: Site) -> Node:
    operands, callees = site.arrays()[:-5], site.get("called_computations", list)
    if not operands or len(callees) != 1:
        raise ShapeError("expected arrays, initial values, five lists for the window, and a reducer")
    rank = operands[0].shape.rank
    sizes, strides, base, dilations = (site.known(x, "the window", rank) for x in site.operands[-5:-1])
    padding = site.known(site.operands[-1], "the padding", 2 * rank)
    window = list(map(WindowAxis, sizes, strides, padding[::2], padding[1::2], base, dilations))
    scalars = [build.parameter(i, Shape(x.dtype)) for i, x in enumerate(operands)]
    return site.translate(
        Op.REDUCE_WINDOW, *operands, window=window, to_apply=function_for(site, str(callees[0]), scalars)
    )


# By these, JAX says what StableHLO cannot in a program with symbolic sizes.
_SYMBOLIC: dict[str, Handler] = {
    "shape_assertion": _shape_assertion,
    "stablehlo.dynamic_top_k": _top_k,
    "stablehlo.dynamic_rng_bit_generator": _rng_bits,
    "stablehlo.dynamic_reduce_window": _reduce_window,
}
_CHECKS: dict[str, dict[str, float]] = {
    "check.expect_eq": {},
    "check.expect_almost_eq": {"tolerance": 0.0001},
    "check.expect_close": {"min_ulp_difference": 0, "max_ulp_difference": 1},
}
HANDLERS: dict[str, Handler] = {
    **{name + suffix: _check for name in _CHECKS for suffix in ("", "_const")},
    "stablehlo.custom_call": _custom_call,
}
