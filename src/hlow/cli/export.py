"""`hlow export`."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Annotated

import typer

import hlow
from hlow.cli.inputs import gather_inputs
from hlow.cli.output import show_notice
from hlow.cli.parameters import Inputs, ProgramFile, parsed

EXAMPLES = """Examples:

\b
  hlow export model.mlir --name model -o build
  hlow export model.mlir -o build --cpu x86-64-v3
  hlow export solver.mlir -o build --triple aarch64-linux-gnu --callbacks-fail
"""


def export(
    file: ProgramFile,
    inputs: Inputs = None,
    out: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")] = Path(),
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="What the files and functions are called.")
    ] = "model",
    cpu: Annotated[str | None, typer.Option(metavar="C", help="The processor. Default: this one.")] = None,
    triple: Annotated[str, typer.Option(metavar="T", help="Another system, such as aarch64-linux-gnu.")] = "",
    threads: Annotated[int | None, typer.Option(metavar="N", min=1, help="The most that a run can use.")] = None,
    callbacks_fail: Annotated[
        bool, typer.Option("--callbacks-fail", help="Return a failure status in place of a callback in a branch.")
    ] = False,
) -> None:
    """Write a C header, an object file and a shared library.

    Inputs are needed only to settle symbolic sizes.
    """
    module = parsed(file)
    module = gather_inputs(module, inputs, 0)[0] if inputs else module
    with warnings.catch_warnings(record=True) as caught:
        paths = hlow.export(module, out, name, triple=triple, callbacks_fail=callbacks_fail, cpu=cpu, threads=threads)
    for warning in caught:
        show_notice(str(warning.message))
    print(*paths, sep="\n")
