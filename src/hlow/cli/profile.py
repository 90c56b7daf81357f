"""`hlow profile`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

import hlow
from hlow.cli import scripts
from hlow.cli.inputs import gather_inputs
from hlow.cli.parameters import Html, Inputs, Json, ProgramOrScript, Seed, files_in_use, parsed, save_texts
from hlow.errors import ArgumentError
from hlow.system.files import Outputs
from hlow.tools.inspection.formatting import duration

EXAMPLES = """Examples:

\b
  hlow profile train.py --html train.html -- --steps 100
  hlow profile model.mlir                  on random inputs
  hlow profile model.mlir inputs.npz --trace trace.json
  hlow profile model.mlir --against xla
"""


def profile(
    file: ProgramOrScript,
    inputs: Inputs = None,
    seed: Seed = None,
    trace: Annotated[Path | None, typer.Option(metavar="OUT", help="Write a trace that Perfetto opens.")] = None,
    against: Annotated[str, typer.Option(metavar="xla", help="Time XLA on the same program too. Needs JAX.")] = "",
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Time each kernel of a program on the CPU, or of every program of a script."""
    if scripts.is_script(file, {"--random": seed, "--trace": trace, "--against": against or None}):
        scripts.inspect(file, inputs or [], as_json, html, is_timed=True)
    if against not in ("", "xla"):
        raise ArgumentError(f"--against takes only xla, not {against!r}")
    outputs = Outputs(filter(None, [html, trace]), inputs=files_in_use(file, inputs))
    seed = 0 if seed is None and not inputs else seed
    module, arguments = gather_inputs(parsed(file, seed), inputs or [], seed)
    program = hlow.compile(module, "cpu")
    program.infeed.close()  # nothing here would ever feed it
    report = program.profile(*arguments)
    data, text = report.data(), str(report)
    if against:
        from hlow.jax.xla_baseline import seconds_on_xla

        data["xla_seconds"] = theirs = seconds_on_xla(module, arguments)
        text += f"\n\nXLA: {duration(theirs)} a call, which is {theirs / report.seconds:.2f} times hlow's"
    texts = [report.html()] if html else []
    save_texts(outputs, [*texts, json.dumps(report.trace())] if trace else texts)
    print(json.dumps(data, indent=1) if as_json else text)
