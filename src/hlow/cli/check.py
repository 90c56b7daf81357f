"""`hlow check`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer

import hlow
from hlow.cli import scripts, spec_tests
from hlow.cli.inputs import gather_inputs
from hlow.cli.output import show_notice, show_verdict
from hlow.cli.parameters import Device, Inputs, ProgramOrScript, Seed, read_program
from hlow.errors import counted
from hlow.frontends.files import holds_bytecode, parse_bytes, text_in
from hlow.ir import Module
from hlow.ir.trees import Array
from hlow.runtime.devices import choose_device
from hlow.tools.check.bisection import Bisection, Runner

EXAMPLES = """Examples:

\b
  hlow check train.py -- --steps 10        a script's results and times, against XLA's
  hlow check model.mlir                    on random inputs
  hlow check model.mlir inputs.npz --device cuda
  hlow check stablehlo/tests/interpret/*.mlir
"""

Tolerance = Annotated[
    float | None,
    typer.Option(
        metavar="T", min=0, help="The relative error allowed in floats. Default: by type, or what rounding explains."
    ),
]


def check(
    file: ProgramOrScript, inputs: Inputs = None, device: Device = None, seed: Seed = None, tolerance: Tolerance = None
) -> None:
    """Compare a device's results with the interpreter's, or a script's on hlow with XLA's.

    If a program's differ, name the first instruction that does. A StableHLO test file, with check ops, is run on
    the device instead; several may be given.
    """
    if scripts.is_script(file, {"--random": seed}):
        scripts.check(file, inputs or [], device, tolerance)
    data, path = read_program(file)
    is_interpreter = choose_device(device) == "interpreter"  # an unknown device is one error, not one for each test
    if not holds_bytecode(data) and spec_tests.is_test_file(text_in(data, path)):
        files = [(data, path), *(read_program(each) for each in inputs or [])]
        texts = [(text_in(data, path), path) for data, path in files]
        passed = spec_tests.run_files(texts, lambda module: _compiled(module, device)([]))
    else:
        if is_interpreter:
            show_notice("this compares the interpreter with itself; name another device with --device")
        module = parse_bytes(data, path, seed=seed)
        module, arguments = gather_inputs(module, inputs or [], 0 if seed is None and not inputs else seed)
        passed = _compare(module, arguments, device, tolerance)
    raise typer.Exit(0 if passed else 1)


def _compiled(module: Module, device: str | None, **options: Any) -> Runner:
    run = hlow.compile(module, device=device, **options)
    run.infeed.close()  # nothing here would ever feed it
    return lambda arguments: [np.asarray(result) for result in run(*arguments)]


def _compare(module: Module, arguments: Sequence[Array], device: str | None, tolerance: float | None) -> bool:
    search = Bisection(_compiled, device, tolerance)
    found = search.first_divergence(module.entry, arguments)
    if found is None:
        if search.excused:
            elements = counted(search.excused, "element")
            show_notice(f"rounding alone explains {elements} beyond the tolerance; --tolerance T allows no such excuse")
        show_verdict(f"ok: every result of {module.name} agrees with the interpreter's")
        return True
    node = found.node
    name = f"%{node.origin.name} = " if node.origin and node.origin.name else ""
    message = f"{name}{node.type} {node.op} is the first instruction to differ from the interpreter"
    notes = [found.difference, *found.within]
    if node.origin and node.origin.source_file:
        notes.append(f"from {node.origin.source_file}:{node.origin.source_line}")
    show_verdict("\n".join([node.span.render(message) if node.span else f"error: {message}", *notes]))
    return False
