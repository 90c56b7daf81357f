"""Ops that hold regions or call functions. HLO's computations capture nothing, so outer values become operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from hlow.errors import ShapeError, UnsupportedError
from hlow.frontends.mlir.tree import Region
from hlow.frontends.stablehlo.arrays import window_of
from hlow.frontends.stablehlo.importer import Handler, RegionScope, Site
from hlow.ir import Computation, DType, Node, Op, Origin, Shape, build, make
from hlow.ir.ops import BY_TEXT


class _Closure:
    """The outer values that some regions use: constants, which each gets a copy of, and the rest, to be passed."""

    def __init__(self, site: Site, *regions: Region) -> None:
        self.site = site
        names = list(dict.fromkeys(name for region in regions for name in region.captured))
        self.constants: dict[str, Node] = {}
        self.passed: dict[str, Node] = {}
        for name, x in zip(names, site.scope.look_up(names, site.op)):
            if _is_constant(x):
                self.constants[name] = x
            elif size := site.importer.size_constant(x):
                self.constants[name] = size
            else:
                self.passed[name] = x

    def enter(self, passed: Sequence[Node] = ()) -> RegionScope:
        scope = RegionScope(self.site.importer, self.site.span)
        scope.values = {name: _copied(x) for name, x in self.constants.items()} | dict(zip(self.passed, passed))
        return scope

    def on_tuple(
        self, name: str, region: Region, state: Node, root: Callable[[list[Node], list[Node]], Node]
    ) -> Computation:
        """A computation of one tuple like `state`: the region's arguments, then the passed values."""
        parameter = build.parameter(0, state.type, self.site.origin)
        parts = build.elements(parameter)
        split = len(parts) - len(self.passed)
        scope = self.enter(parts[split:])
        return scope.finish(name, [parameter], root(scope.run(region, parts[:split]), parts[split:]))


def _is_constant(x: Node) -> bool:
    return x.op is Op.CONSTANT or (x.op is Op.BROADCAST and x.operands[0].op is Op.CONSTANT)


def _copied(constant: Node) -> Node:
    return constant.with_operands(map(_copied, constant.operands))


def _closed(site: Site, region: Region) -> Computation:
    """A reducer, comparator or the like, which HLO gives no way to pass an outer value to."""
    closure = _Closure(site, region)
    values = {name: site.importer.fold(x) for name, x in closure.passed.items()}
    if varying := [name for name, value in values.items() if value is None]:
        message = f"{site.op.name}: the region uses {varying[0]} from outside, where only constants are supported"
        raise UnsupportedError(message, site.span)
    scope = closure.enter([build.constant(value) for value in values.values()])
    parameters = scope.parameters(region)
    return scope.finish("region", parameters, build.tuple_unless_one(scope.run(region, parameters)))


def _only_region(site: Site) -> Computation:
    return _closed(site, site.regions(1)[0])


def _promoted(operands: Sequence[Node], reducer: Computation) -> list[Node]:
    """A reducer may work in wider types than its op's operands have. The operands take its types in turn."""
    shapes = reducer.parameter_shapes[: len(reducer.parameters) // 2] * len(operands)
    wider = [shape.dtype if isinstance(shape, Shape) else DType.TOKEN for shape in shapes]
    promoted = [build.convert(x, dtype) if _widens(x.dtype, dtype) else x for x, dtype in zip(operands, wider)]
    return promoted or list(operands)


def _widens(narrow: DType, wide: DType) -> bool:
    return (narrow.kind == wide.kind or (narrow.is_integer and wide.is_integer)) and narrow.bits <= wide.bits


def _applied(site: Site) -> Computation:
    """The reducer of the short form, `applies stablehlo.add`."""
    name = site.get("applies", str)
    dialect, _, text = name.partition(".")
    op = BY_TEXT.get(text.replace("_", "-")) if dialect in ("stablehlo", "mhlo") else None
    if op is None or op.row.own or not op.elementwise or not site.operands:
        raise UnsupportedError(f"{site.op.name}: it cannot apply {name}", site.span)
    return _region_applying(op, site.arrays()[-1].dtype)


@cache
def _region_applying(op: Op, dtype: DType) -> Computation:
    a, b = (build.parameter(i, Shape(dtype), Origin(name)) for i, name in enumerate("ab"))
    return Computation("region", [a, b], make(op, a, b, origin=Origin("c")))


def _reduction(op: Op) -> Handler:
    def convert(site: Site) -> Node:
        reducer = _applied(site) if "applies" in site.attrs else _only_region(site)
        return site.translate(op, *_promoted(site.arrays(), reducer), to_apply=reducer)

    return convert


def _reduce_window(site: Site) -> Node:
    reducer, window = _only_region(site), window_of(site, site.ints("window"))
    return site.translate(Op.REDUCE_WINDOW, *_promoted(site.arrays(), reducer), window=window, to_apply=reducer)


def _select_and_scatter(site: Site) -> Node:
    select, scatter = (_closed(site, region) for region in site.regions(2))
    narrow = site.arrays(3)[0]
    x, source, initial = _promoted(site.operands, scatter)
    if x is not narrow and select.parameter_shapes == (Shape(narrow.dtype),) * 2:
        choose = select
        select = build.trace(
            "select",
            [Shape(x.dtype)] * 2,
            lambda *pair: build.inline(choose, [build.convert(each, narrow.dtype) for each in pair]),
        )
    window = window_of(site, site.ints("window", (1,) * x.shape.rank))
    return site.translate(Op.SELECT_AND_SCATTER, x, source, initial, window=window, select=select, scatter=scatter)


def _scatter(site: Site) -> Node:
    combine, operands = _only_region(site), site.arrays()
    count = len(operands) // 2
    arrays, updates = _promoted(operands[:count], combine), _promoted(operands[count + 1 :], combine)
    operands = [*arrays, *operands[count : count + 1], *updates]
    return site.translate(Op.SCATTER, *operands, to_apply=combine)


def _sort(site: Site) -> Node:
    axis = site.get("dimension", int, -1)
    if axis < 0 and site.arrays():
        axis += site.operands[0].shape.rank
    return site.translate(Op.SORT, *site.operands, dimensions=(axis,), to_apply=_only_region(site))


def _scan(site: Site) -> list[Node]:
    (region,) = site.regions(1)
    closure = _Closure(site, region)
    carries = site.get("num_carries", int, None)
    if carries is None:
        carries = sum(site.ints("operandSegmentSizes")[1:])
    # Outer values ride along as extra carries.
    outer, scope = list(closure.passed.values()), closure.enter()
    parameters = scope.parameters(region)
    extra = [build.parameter(len(parameters) + i, x.type) for i, x in enumerate(outer)]
    scope.values.update(zip(closure.passed, extra))
    body = scope.finish("scan", parameters + extra, build.tuple_unless_one(scope.run(region, parameters) + extra))
    attrs = {"dimensions": site.ints("dimensions"), "is_reverse": site.get("is_reverse", bool, False)}
    results = build.elements(
        site.emit(Op.SCAN, *site.operands, *outer, num_carries=carries + len(outer), to_apply=body, **attrs)
    )
    return results[: len(results) - len(outer)]


def _while(site: Site) -> list[Node]:
    condition, body = site.regions(2)
    closure = _Closure(site, condition, body)
    state = build.tuple_of([*site.operands, *closure.passed.values()])
    loop = site.emit(
        Op.WHILE,
        state,
        condition=closure.on_tuple("condition", condition, state, lambda results, _: build.tuple_unless_one(results)),
        body=closure.on_tuple("body", body, state, lambda results, passed: build.tuple_of(results + passed)),
    )
    return build.elements(loop)[: len(site.operands)]


def _case(site: Site) -> list[Node]:
    (which,), regions = site.arrays(1), site.op.regions
    if not regions or which.dims:
        raise ShapeError("expected a scalar, and at least one branch for it to choose")
    # An export for several platforms may hold branches that make sense only on the others.
    if known := site.importer.size_constant(which):
        index = int(known.attrs["value"])
        return site.scope.inline(regions[index if 0 <= index < len(regions) else -1], [])
    states, branches = [], []
    for region in regions:
        closure = _Closure(site, region)
        states.append(build.tuple_of(closure.passed.values()))
        branches.append(closure.on_tuple("branch", region, states[-1], lambda results, _: build.tuple_of(results)))
    return build.elements(site.emit(Op.CONDITIONAL, which, *states, branch_computations=branches))


def function_for(site: Site, name: str, operands: Sequence[Node]) -> Computation:
    importer = site.importer
    declared = [argument.type for argument in importer.body_of(name, site.span).arguments]
    types = [x.type for x in operands]
    if declared != types:
        if len(declared) != len(types) or not all(ours.admits(theirs) for ours, theirs in zip(declared, types)):
            raise ShapeError(f"@{name} takes {declared}, not {types}")
        declared = [ours if ours == theirs else theirs for ours, theirs in zip(declared, types)]
    return importer.function(name, declared, [importer.size_constant(x) for x in operands], site.span)


def call(site: Site, name: str) -> Node | list[Node]:
    return site.emit(Op.CALL, *site.operands, to_apply=function_for(site, name, site.operands))


def _async_start(site: Site) -> Node:
    """The work is done at once, and a future is the value itself."""
    (region,) = site.regions(1)
    return build.tuple_unless_one(site.scope.inline(region, site.operands if region.arguments else []))


HANDLERS: dict[str, Handler] = {
    "stablehlo.reduce": _reduction(Op.REDUCE),
    "stablehlo.all_reduce": _reduction(Op.ALL_REDUCE),
    "stablehlo.reduce_scatter": _reduction(Op.REDUCE_SCATTER),
    "stablehlo.reduce_window": _reduce_window,
    "stablehlo.select_and_scatter": _select_and_scatter,
    "stablehlo.scatter": _scatter,
    "stablehlo.sort": _sort,
    "stablehlo.map": lambda site: site.translate(Op.MAP, *site.operands, to_apply=_only_region(site)),
    "stablehlo.while": _while,
    "stablehlo.case": _case,
    "stablehlo.if": _case,
    "stablehlo.async_start": _async_start,
    "chlo.scan": _scan,
    "call": lambda site: call(site, site.unnamed(0, "callee", str)),
    "func.call": lambda site: call(site, site.unnamed(0, "callee", str)),
}
