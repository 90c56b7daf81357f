"""What the command prints. It is in colour only on a terminal, and never under NO_COLOR."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import numpy as np

from hlow.errors import HlowError
from hlow.ir.trees import Array, in_numpy_type, shape_of
from hlow.tools.inspection.formatting import printable


@contextmanager
def streams_ready() -> Iterator[None]:
    """Any name prints, whatever the terminal's encoding; and output that is lost is an error here, not at exit."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        try:
            print(end="", flush=True)
        except OSError:
            with suppress(OSError):
                sys.stdout.close()  # or Python would try again
            raise


def _print(text: str, styles: dict[str, str], stream: TextIO | None) -> None:
    """`styles` maps patterns to the styles of the text that they match. A stream that was closed is None."""
    if stream is None:
        return
    text = "\n".join(map(printable, text.split("\n")))
    if not stream.isatty() or os.environ.get("NO_COLOR"):
        print(text, file=stream)
        return
    from rich.console import Console
    from rich.text import Text

    styled = Text(text)
    for pattern, style in styles.items():
        styled.highlight_regex(pattern, style)
    Console(file=stream, soft_wrap=True).print(styled)


def show_error(error: HlowError) -> None:
    _print(str(error) if error.span else f"error: {error}", {r"\berror:|\^+$": "bold red"}, sys.stderr)


def show_notice(message: str) -> None:
    _print(f"note: {message}", {"^note:": "yellow"}, sys.stderr)


def show_verdict(message: str) -> None:
    _print(message, {r"^ok\b": "green", r"^FAIL\b|\berror:|(?m:\^+$)": "bold red"}, sys.stdout)


def show_result(name: str, array: Array) -> None:
    values = np.array2string(in_numpy_type(array), separator=", ", max_line_width=120)
    _print(f"{printable(name)}: {shape_of(array)}\n{values}", {r"^.*": "bold"}, sys.stdout)
