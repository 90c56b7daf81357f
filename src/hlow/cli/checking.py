"""`hlow check`."""

from __future__ import annotations

from typing import Annotated

import typer

from hlow.cli import compare, spec_tests
from hlow.cli.inputs import gather_inputs
from hlow.cli.output import show_notice
from hlow.cli.parameters import Device, Inputs, Program, Seed, read_program
from hlow.frontends.files import holds_bytecode, parse_bytes, text_in
from hlow.runtime.devices import choose_device

EXAMPLES = """Examples:

\b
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
    file: Program, inputs: Inputs = None, device: Device = None, seed: Seed = None, tolerance: Tolerance = None
) -> None:
    """Compare a device's results with the interpreter's.

    If they differ, name the first instruction that does. A StableHLO test file, with check ops, is run on
    the device instead; several may be given.
    """
    data, path = read_program(file)
    is_interpreter = choose_device(device) == "interpreter"  # an unknown device is one error, not one for each test
    if not holds_bytecode(data) and spec_tests.is_test_file(text_in(data, path)):
        files = [(data, path), *(read_program(str(each)) for each in inputs or [])]
        passed = spec_tests.run_files([(text_in(data, path), path) for data, path in files], device)
    else:
        if is_interpreter:
            show_notice("this compares the interpreter with itself; name another device with --device")
        module = parse_bytes(data, path, seed=seed)
        module, arguments = gather_inputs(module, inputs or [], 0 if seed is None and not inputs else seed)
        passed = compare.check(module, arguments, device, tolerance)
    raise typer.Exit(0 if passed else 1)
