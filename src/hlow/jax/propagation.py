"""Sharding propagation, by Shardy's own passes in jaxlib, so that arrays are laid out as they would be on XLA."""

from __future__ import annotations

import re
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

# hlow's partitioner finds its own reshards, and Shardy's would sum partial sums at every call of a function. The pass
# that dumps the module is not registered under its name.
_LEFT_OUT = re.compile(
    r"(sdy-save-module|sdy-insert-func-call-reshards|func\.func\(sdy-insert-explicit-reshards[^()]*\)),"
)


def propagated(module: Any) -> Any:
    """A copy with a sharding on every value that can have one. A module from before Shardy is left as it is."""
    if not any(op.operation.name == "sdy.mesh" for op in module.regions[0].blocks[0].operations):
        return module
    copy = module.operation.clone(False)
    with copy.context:
        copy.operation.walk(_give_rule)
        passes = str(PassManager.parse("builtin.module(sdy-propagation-pipeline)"))
        PassManager.parse(_LEFT_OUT.sub("", passes)).run(copy.operation)
        copy.operation.walk(_free_call)
    return copy


def _free_call(op: Any) -> Any:
    """Shardy allows a call no uneven shards, as if JAX had to hold them. Its callee's ops have shardings anyway."""
    if op.name == "func.call" and "sdy.sharding" in op.attributes:
        del op.attributes["sdy.sharding"]
    return ir.WalkResult.ADVANCE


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
