"""The files of the option `dump`: the module after each pass."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from itertools import count
from pathlib import Path

from hlow.errors import ArgumentError
from hlow.ir import Computation, Module

_FILE_NAME = r"([0-9]+)-[0-9]+-[a-z-]+\.hlo"


class Dump:
    """One compile's files, such as `0007-4-simplify.hlo`. They share a number that no other compile has."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.number: int | None = None

    def write(self, label: str, entry: Computation, seconds: float) -> None:
        if not self.folder:
            return
        text = f"// {label}: {seconds * 1e3:.1f} ms\n{Module(entry.name, entry)}"
        try:
            if self.number is None:
                self._claim_number(label, text)
            else:
                self._create(self.number, label, text)
        except OSError as error:
            raise ArgumentError(f"cannot dump to {self.folder}: {error.strerror}") from None

    def _claim_number(self, label: str, text: str) -> None:
        """Every compile starts with the same pass, so of threads and processes that race, one creates its file."""
        os.makedirs(self.folder, exist_ok=True)
        taken = [int(found[1]) for name in os.listdir(self.folder) if (found := re.fullmatch(_FILE_NAME, name))]
        for number in count(max(taken, default=0) + 1):
            with suppress(FileExistsError):
                self._create(number, label, text)
                self.number = number
                return

    def _create(self, number: int, label: str, text: str) -> None:
        with Path(self.folder, f"{number:04}-{label}.hlo").open("x", encoding="utf-8") as file:
            file.write(text)
