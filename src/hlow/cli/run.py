"""`hlow run`."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

import hlow
from hlow.cli import arrays, output, scripts
from hlow.cli.inputs import gather_inputs
from hlow.cli.parameters import Device, Inputs, ProgramOrScript, Seed, files_in_use, parsed
from hlow.errors import ArgumentError
from hlow.ir.trees import Array, flatten
from hlow.runtime.collectives.joining import own_rank
from hlow.runtime.feeds import Feed
from hlow.system.files import Outputs

if TYPE_CHECKING:
    from hlow.runtime.collectives.mpi import Rank

EXAMPLES = """Examples:

\b
  hlow run train.py -- --steps 100         a script, with its arguments
  hlow run model.mlir x.npy y.npy          inputs by position
  hlow run model.mlir inputs.npz -o y.npz  inputs by name; save the results
  cat dump.hlo | hlow run - --random 0     made-up inputs
  hlow run sum.hlo 'x{replica}.npy' --replicas 4
  mpiexec -n 4 hlow run sum.hlo 'x{replica}.npy'
"""
_NUMBER = "{replica}"

Out = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="OUT", help="Save the results to a .npz or .safetensors file.")
]
ReplicaCount = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Run N copies together. {replica} in a file's name is each one's number."),
]


def run(
    file: ProgramOrScript,
    inputs: Inputs = None,
    device: Device = None,
    seed: Seed = None,
    out: Out = None,
    replicas: ReplicaCount = None,
) -> None:
    """Compile a program, run it, and print its results. Or run a JAX script on hlow."""
    if scripts.is_script(file, {"--random": seed, "--output": out, "--replicas": replicas}):
        scripts.run(file, inputs or [], device)
    rank, paths = own_rank(), list(map(Path, inputs or []))
    with rank.reporting_failure() if rank else nullcontext():
        count = replicas or (rank.count if rank else None)
        _outputs(out, file, paths, count or 1, rank)
        module = parsed(file, seed, count)
        specialised, first = _gathered(module, paths, seed, rank.number if rank else 0)
        program = hlow.compile(specialised, device=device, replicas=count)
        program.infeed.close()  # nothing here would ever feed it
        outputs = _outputs(out, file, paths, program.replicas, rank)  # the program may declare the count
        if rank or program.replicas == 1:
            results = [program(*first)]
        else:
            differ = any(_NUMBER in str(path) for path in paths)
            others = [_gathered(module, paths, seed, n)[1] if differ else first for n in range(1, program.replicas)]
            results = program.run_replicas([first, *others])
        _deliver(program, results, outputs, rank.number if rank else 0)


def _gathered(module: hlow.Module, paths: list[Path], seed: int | None, number: int) -> tuple[hlow.Module, list[Array]]:
    return gather_inputs(module, [_numbered(path, number) for path in paths], seed)


def _outputs(out: Path | None, file: str, paths: list[Path], count: int, rank: Rank | None) -> Outputs:
    """A file for each replica of this process. `y.npz` becomes `y.0.npz`, unless it says where the number goes."""
    if out is None:
        return Outputs()
    arrays.check_format(out)
    numbers = [rank.number] if rank else range(count)
    inputs = files_in_use(file, {_numbered(path, number) for path in paths for number in range(count)})
    if count == 1 or _NUMBER in str(out):
        return Outputs([_numbered(out, number) for number in numbers], inputs=inputs)
    if not out.parent.is_dir():
        raise ArgumentError(f"cannot write {out}: there is no folder {out.parent}")
    derived = [out.with_name(f"{out.stem}.{number}{out.suffix}") for number in numbers]
    return Outputs(derived=dict.fromkeys(derived, arrays.is_saved_by_hlow), inputs=inputs)


def _deliver(program: hlow.Executable, results: list[tuple[Array, ...]], outputs: Outputs, first: int) -> None:
    """Save before printing, which ends early if the reader does. `first` is the number of the first replica."""
    named = [{spec.name: np.asarray(x) for spec, x in zip(program.outputs, values)} for values in results]
    sent = _drained(program.outfeed)
    with outputs.replacing() as drafts:  # replicas on threads share one queue, which goes with the first
        for draft, values in zip(drafts, [_with_outfeed(named[0], sent), *named[1:]]):
            arrays.save(draft, values)
    for name, value in sent.items():
        output.show_result(name, value)
    for number, values in enumerate(named, first):
        for name, value in values.items():
            output.show_result(f"replica {number}: {name}" if program.replicas > 1 else name, value)


def _drained(feed: Feed) -> dict[str, Array]:
    sent: dict[str, Array] = {}
    for number in range(len(feed)):
        leaves = list(flatten(feed.get()))
        sent |= {f"outfeed {number}" + f".{i}" * (len(leaves) > 1): x for i, x in enumerate(leaves)}
    return sent


def _with_outfeed(results: dict[str, Array], sent: dict[str, Array]) -> dict[str, Array]:
    saved = dict(results)
    for name, array in sent.items():
        while name in saved:  # a program may give a result any name
            name += "_"
        saved[name] = array
    return saved


def _numbered(path: Path, number: int) -> Path:
    return Path(str(path).replace(_NUMBER, str(number)))
