"""The compiler, top to bottom."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from hlow import cpu
from hlow.ir import Computation, Module
from hlow.native import host_target
from hlow.native.abi import Program
from hlow.options import Options
from hlow.passes.contract import contract_products
from hlow.passes.dots import lower_dots
from hlow.passes.dynamic_shapes import DynamicSignature, has_dynamic_shapes, remove_dynamic_shapes
from hlow.passes.expand import expand
from hlow.passes.fuse import fuse
from hlow.passes.normalise import normalise
from hlow.passes.simplify import simplify
from hlow.passes.split_complex import split_complex
from hlow.passes.trap_nans import trap_nans
from hlow.plan import Plan
from hlow.runtime.dumps import Dump
from hlow.runtime.progress import stage
from hlow.target import Target

if TYPE_CHECKING:
    from hlow.gpu.offload import Offload


def prepare(module: Module, options: Options | None = None) -> tuple[Computation, DynamicSignature | None]:
    """The program on flat arrays of fixed sizes, and how to pad and crop them if their sizes are only bounds."""
    entry = normalise(module.entry)
    if options and options.trap_nans:
        entry = trap_nans(entry)
    return remove_dynamic_shapes(entry) if has_dynamic_shapes(module) else (entry, None)


def optimise(entry: Computation, target: Target, options: Options, offload: Offload | None = None) -> Computation:
    """From a prepared program to fusions. `offload` hands products to a device's libraries."""
    simplified = None

    def simplify_if_changed(x: Computation) -> Computation:
        nonlocal simplified
        if x is not simplified:
            simplified = simplify(x)
        return simplified

    passes: list[tuple[str, Callable[[Computation], Computation]]] = [
        ("expand", lambda x: expand(x, target)),
        *([("offload-complex", offload.complex_products)] if offload else []),
        ("split-complex", split_complex),  # after expand, whose recipes may use complex numbers
        ("simplify", simplify_if_changed),
        *([("offload", offload.real_products)] if offload else []),
        ("lower-dots", lambda x: lower_dots(x, target, options)),  # once transposes and constants have settled
        ("simplify", simplify_if_changed),  # hoists and folds the packing of dots' operands
        ("contract-products", contract_products),  # after equal values merge, and before fusion repeats any
        ("fuse", lambda x: fuse(x, target)),
    ]
    dump = Dump(options.dump)
    dump.write("0-normalise", entry, 0)
    for number, (name, run) in enumerate(passes, 1):
        start = time.perf_counter()
        with stage(name):
            entry = run(entry)
        dump.write(f"{number}-{name}", entry, time.perf_counter() - start)
    return entry


def plan_for_cpu(entry: Computation, options: Options, donated: frozenset[int]) -> tuple[Plan, Program, Target]:
    target = host_target(options.cpu)
    fused = optimise(entry, target, options)
    with stage("emit"):
        plan, program = cpu.generate(fused, target, options, donated)
    return plan, program, target
