"""The arguments that several commands take."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from hlow.errors import ArgumentError
from hlow.frontends.files import parse_bytes, read_bytes
from hlow.ir import Module
from hlow.system.files import STANDARD_OUTPUT, InputFile, Outputs
from hlow.system.progress import stage

ProgramFile = Annotated[
    str, typer.Argument(metavar="FILE", help="An HLO or StableHLO program; - reads standard input.")
]
ProgramOrScript = Annotated[
    str, typer.Argument(metavar="FILE", help="An HLO or StableHLO program (- reads standard input), or a .py script.")
]
Inputs = Annotated[
    list[str] | None,  # not paths, since a script must get its arguments as they were typed
    typer.Argument(metavar="INPUT", help=".npy files by position; .npz and .safetensors files by name."),
]
Device = Annotated[
    str | None, typer.Option("--device", "-d", metavar="D", help="One of `hlow devices`. Default: HLOW_DEVICE, or cpu.")
]
Seed = Annotated[
    int | None,
    typer.Option("--random", metavar="SEED", min=0, help="Make up missing inputs and elided constants."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Html = Annotated[Path | None, typer.Option(metavar="OUT", help="Write a page with the graph, memory and a roofline.")]


def read_program(file: str) -> tuple[bytes, str]:
    if file != "-":
        return read_bytes(file), file
    if sys.stdin is None:
        raise ArgumentError("standard input is closed")
    return sys.stdin.buffer.read(), "<stdin>"


def files_in_use(file: str, inputs: Iterable[Path | str] | None) -> list[InputFile]:
    """What a command must not overwrite. Standard input and output may be files, too."""
    files: list[InputFile] = [*(inputs or ()), STANDARD_OUTPUT]
    with suppress(AttributeError, OSError, ValueError):  # it is closed, or has no descriptor
        files.append(sys.stdin.fileno() if file == "-" else file)
    return files


def parsed(file: str, seed: int | None = None, replicas: int | None = 1) -> Module:
    from hlow.driver import for_devices

    data, path = read_program(file)
    with stage("parse"):
        return for_devices(parse_bytes(data, path, seed=seed), replicas)


def save_texts(outputs: Outputs, texts: list[str]) -> None:
    with outputs.replacing() as drafts:
        for draft, text in zip(drafts, texts, strict=True):
            draft.write_text(text, encoding="utf-8")
