"""Sharding propagation, by Shardy's own passes in jaxlib, so that arrays are laid out as they would be on XLA."""

from __future__ import annotations

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

# These weaken shardings to what a caller can hold. That suits `main`, but would gather at every call of a function.
_EDGE_PASSES = "sdy-update-non-divisible-input-output-shardings,sdy-remove-sub-axes-in-input-output-shardings"


def propagated(module: Any) -> Any:
    """A copy with a sharding on every value that can have one. A module from before Shardy is left as it is."""
    if not any(op.operation.name == "sdy.mesh" for op in module.regions[0].blocks[0].operations):
        return module
    copy = module.operation.clone(False)
    with copy.context:
        copy.operation.walk(_give_rule)
        before, edges, after = _pipeline().partition(_EDGE_PASSES)
        _run(before, copy)
        kept = _shardings_of_calls(copy)
        _run(edges, copy)
        for op, name, attribute in kept:
            op.attributes[name] = attribute
        _run(after, copy)
    return copy


def _pipeline() -> str:
    """Its passes, less the one that dumps the module, which has no name to be asked for by."""
    text = str(PassManager.parse("builtin.module(sdy-propagation-pipeline)"))
    return text.removeprefix("builtin.module(").removesuffix(")").replace("sdy-save-module,", "")


def _run(passes: str, module: Any) -> None:
    PassManager.parse(f"builtin.module({passes.strip(',')})").run(module.operation)


def _shardings_of_calls(module: Any) -> list[tuple[Any, str, Any]]:
    """The attributes that hold them, on each call and on each function but `main`."""
    found: list[tuple[Any, str, Any]] = []

    def visit(op: Any) -> Any:
        if op.name == "func.call" or (op.name == "func.func" and op.attributes["sym_name"].value != "main"):
            names = "arg_attrs", "res_attrs", "sdy.sharding"
            found.extend((op, name, op.attributes[name]) for name in names if name in op.attributes)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _give_rule(op: Any) -> Any:
    """XLA has expanded CHLO's ops by now, so Shardy does not know them. All but the last axis of a top-k passes."""
    if op.name.startswith("chlo.") and op.operands and not op.regions and op.name != "chlo.ragged_dot":
        shapes = [[x.type.shape for x in values] for values in (op.operands, op.results)]
        first = shapes[0][0]
        shared = len(first) - (op.name == "chlo.top_k")
        if first and all(
            len(dims) == len(first) and dims[:shared] == first[:shared] for each in shapes for dims in each
        ):
            sizes = list(first[:shared])

            def factors(dims: list[int]) -> str:
                numbers = [*range(shared), *range(len(sizes), len(sizes) + len(dims) - shared)]
                sizes.extend(dims[shared:])
                return f"[{', '.join(map(_factor, numbers))}]"

            operands, results = (", ".join(map(factors, each)) for each in shapes)
            listed = ", ".join(f"{_factor(i)}={n}" for i, n in enumerate(sizes))
            rule = f"#sdy.op_sharding_rule<({operands})->({results}) {{{listed}}}, custom>"
            op.attributes["sdy.sharding_rule"] = ir.Attribute.parse(rule)
    return ir.WalkResult.ADVANCE


def _factor(number: int) -> str:
    """Shardy's names run from i to z, and then from z_1."""
    return chr(ord("i") + number) if number < 18 else f"z_{number - 17}"
