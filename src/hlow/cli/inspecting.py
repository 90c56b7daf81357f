"""`hlow explain` and `hlow profile`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

import hlow
from hlow.cli.inputs import gather_inputs
from hlow.cli.parameters import Inputs, Program, Seed, files_in_use, parsed
from hlow.errors import ArgumentError
from hlow.options import Options
from hlow.system.files import Outputs

EXPLAIN_EXAMPLES = """Examples:

\b
  hlow explain model.mlir
  hlow explain model.mlir --html model.html
  hlow explain model.mlir --emit asm --target neoverse-n1
  hlow explain model.mlir --emit ptx
"""
PROFILE_EXAMPLES = """Examples:

\b
  hlow profile model.mlir                  on random inputs
  hlow profile model.mlir inputs.npz --trace trace.json
  hlow profile model.mlir --against xla
"""

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Html = Annotated[Path | None, typer.Option(metavar="OUT", help="Write a page with the graph, memory and a roofline.")]


def explain(
    file: Program,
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
    """Show a program's kernels, copies and memory.

    Inputs are needed only to settle symbolic sizes.
    """
    from hlow.runtime.collectives.replicas import replicas_for
    from hlow.tools.inspection.explain import explain_for

    if emit and as_json:
        raise ArgumentError("--emit and --json both say what to print; give one of them")
    outputs = Outputs(filter(None, [html]), inputs=files_in_use(file, inputs))
    options, module = Options.resolve(), parsed(file, 0)
    module = gather_inputs(module, inputs, 0)[0] if inputs else module
    copies = replicas_for(module, replicas) if replicas or module.partitioning.devices > 1 else None
    report = explain_for(target or ("sm_90" if emit == "ptx" else options.cpu), module, options, copies)
    text = report.emit(emit).rstrip("\n") if emit else json.dumps(report.data(), indent=1) if as_json else report
    _save(outputs, [report.html()] if html else [])
    print(text)


def profile(
    file: Program,
    inputs: Inputs = None,
    seed: Seed = None,
    trace: Annotated[Path | None, typer.Option(metavar="OUT", help="Write a trace that Perfetto opens.")] = None,
    against: Annotated[str, typer.Option(metavar="xla", help="Time XLA on the same program too. Needs JAX.")] = "",
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Time each kernel of a program on the CPU."""
    from hlow.tools.inspection.formatting import duration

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
        from hlow.jax.peer import seconds_on_xla

        data["xla_seconds"] = theirs = seconds_on_xla(module, arguments)
        text += f"\n\nXLA: {duration(theirs)} a call, which is {theirs / report.seconds:.2f} times hlow's"
    texts = [report.html()] if html else []
    _save(outputs, [*texts, json.dumps(report.trace())] if trace else texts)
    print(json.dumps(data, indent=1) if as_json else text)


def _save(outputs: Outputs, texts: list[str]) -> None:
    with outputs.replacing() as drafts:
        for draft, text in zip(drafts, texts, strict=True):
            draft.write_text(text, encoding="utf-8")
