"""`hlow run`."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

import hlow
from hlow.cli import arrays, output
from hlow.cli.arrays import Array
from hlow.cli.inputs import gather_inputs
from hlow.cli.parameters import Device, Inputs, Program, Seed, parsed
from hlow.ir.trees import flatten
from hlow.runtime.collectives.joining import own_rank
from hlow.runtime.feeds import Feed

if TYPE_CHECKING:
    from hlow.runtime.collectives.mpi import Rank

EXAMPLES = """Examples:

\b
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
Replicas = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Run N copies together. {replica} in a file's name is each one's number."),
]


def run(
    file: Program,
    inputs: Inputs = None,
    device: Device = None,
    seed: Seed = None,
    out: Out = None,
    replicas: Replicas = None,
) -> None:
    """Compile a program, run it, and print its results."""
    rank = own_rank()
    with rank.in_use() if rank else nullcontext():  # if this rank fails, the others are told why
        if out is not None:
            arrays.check_destination(_numbered(out, 0))
        program, results = _results(parsed(file, seed), inputs or [], seed, device, replicas, rank)
        _show_outfeed(program.outfeed)
        for number, values in results.items():
            named = {spec.name: np.asarray(value) for spec, value in zip(program.outputs, values)}
            if out is not None:
                arrays.save(_destination(out, number, program.replicas), named)
            for name, value in named.items():
                output.show_result(f"replica {number}: {name}" if program.replicas > 1 else name, value)


def _results(
    module: hlow.Module, inputs: list[Path], seed: int | None, device: str | None, count: int | None, rank: Rank | None
) -> tuple[hlow.Executable, dict[int, tuple[Array, ...]]]:
    """Those of each replica that this process has, by its number."""

    def gathered(number: int) -> tuple[hlow.Module, list[Array]]:
        return gather_inputs(module, [_numbered(path, number) for path in inputs], seed)

    specialised, first = gathered(rank.number if rank else 0)
    program = hlow.compile(specialised, device=device, replicas=count or (rank.count if rank else None))
    program.infeed.close()  # nothing here would ever feed it
    if rank or program.replicas == 1:
        return program, {rank.number if rank else 0: program(*first)}
    differ = any(_NUMBER in str(path) for path in inputs)
    others = [gathered(number)[1] if differ else first for number in range(1, program.replicas)]
    return program, dict(enumerate(program.run_replicas([first, *others])))


def _show_outfeed(feed: Feed) -> None:
    for number in range(len(feed)):
        for array in flatten(feed.get()):
            output.show_result(f"outfeed {number}", array)


def _destination(out: Path, number: int, count: int) -> Path:
    """Each of several replicas has its own file: `y.npz` becomes `y.0.npz`, unless it says where the number goes."""
    if count > 1 and _NUMBER not in str(out):
        return out.with_name(f"{out.stem}.{number}{out.suffix}")
    return _numbered(out, number)


def _numbered(path: Path, number: int) -> Path:
    return Path(str(path).replace(_NUMBER, str(number)))
