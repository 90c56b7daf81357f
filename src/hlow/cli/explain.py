"""`hlow explain`."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from hlow.cli import scripts
from hlow.cli.inputs import gather_inputs
from hlow.cli.parameters import Html, Inputs, Json, ProgramOrScript, files_in_use, parsed, save_texts
from hlow.errors import ArgumentError
from hlow.options import Options
from hlow.system.files import Outputs

EXAMPLES = """Examples:

\b
  hlow explain train.py -- --steps 1
  hlow explain model.mlir
  hlow explain model.mlir --html model.html
  hlow explain model.mlir --emit asm --target neoverse-n1
  hlow explain model.mlir --emit ptx
"""


def explain(
    file: ProgramOrScript,
    inputs: Inputs = None,
    target: Annotated[
        str, typer.Option(metavar="T", help="A processor, such as x86-64-v4, apple-m1 or sm_90. Default: this one.")
    ] = "",
    emit: Annotated[str, typer.Option(metavar="STAGE", help="Print hlo, plan, llvm, asm or ptx instead.")] = "",
    as_json: Json = False,
    html: Html = None,
    replicas: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Show what each of N copies runs. Default: as it declares.")
    ] = None,
) -> None:
    """Show a program's kernels, copies and memory, or those of a script's programs.

    Inputs are needed only to settle symbolic sizes.
    """
    from hlow.runtime.collectives.replicas import replicas_for
    from hlow.tools.inspection.explain import explain_for

    if scripts.is_script(file, {"--target": target or None, "--emit": emit or None, "--replicas": replicas}):
        scripts.inspect(file, inputs or [], as_json, html, is_timed=False)
    if emit and as_json:
        raise ArgumentError("--emit and --json both say what to print; give one of them")
    outputs = Outputs(filter(None, [html]), inputs=files_in_use(file, inputs))
    options, module = Options.resolve(), parsed(file, 0, replicas)
    module = gather_inputs(module, inputs, 0)[0] if inputs else module
    copies = replicas_for(module, replicas) if replicas or module.partitioning.devices > 1 else None
    report = explain_for(target or ("sm_90" if emit == "ptx" else options.cpu), module, options, copies)
    if emit:
        text = report.emit(emit).rstrip("\n")
    elif as_json:
        text = json.dumps(report.data(), indent=1)
    else:
        text = str(report)
    save_texts(outputs, [report.html()] if html else [])
    print(text)
