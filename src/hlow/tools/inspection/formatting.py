"""Plain text for a terminal."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """A name from the program must not be able to command the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """A column whose head starts with > is set to the right. An empty one is left out."""
    columns = []
    for head, *cells in zip(heads, *rows):
        texts = [printable(str(cell)) for cell in cells]
        fit = str.rjust if head.startswith(">") else str.ljust
        if any(texts):
            texts.insert(0, head.lstrip(">"))
            width = max(map(len, texts))
            columns.append([fit(text, width) for text in texts])
    return ["  ".join(row).rstrip() for row in zip(*columns)]


def first_rows(lines: list[str], most: int = 15) -> list[str]:
    """Of a table."""
    rest = len(lines) - 1 - most
    return [*lines[: 1 + most], f"and {rest} more"] if rest > 1 else lines


def few(items: Sequence[str], most: int, separator: str = " ") -> str:
    shown = separator.join(items[:most])
    return f"{shown} +{len(items) - most}" if len(items) > most else shown


def ranges(numbers: Sequence[int]) -> list[str]:
    """Sorted numbers as 1-3, 7."""
    present = set(numbers)
    ends = zip((n for n in numbers if n - 1 not in present), (n for n in numbers if n + 1 not in present))
    return [str(first) if first == last else f"{first}-{last}" for first, last in ends]


def places(sources: Iterable[str]) -> str:
    """Files and lines, as model.py:5-7,12 train.py:3."""
    lines: dict[str, list[int]] = {}
    for source in sources:
        path, _, line = source.rpartition(":")
        lines.setdefault(path, []).append(int(line))
    return " ".join(f"{os.path.basename(path)}:{','.join(ranges(numbers))}" for path, numbers in lines.items())


def amount(number: float, unit: str = "") -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if number < 999.5 or prefix == "T":
            break
        number /= 1000
    return f"{number:.3g} {prefix}{unit}".rstrip()


def duration(seconds: float) -> str:
    scale, unit = next(((k, u) for k, u in ((1, "s"), (1e3, "ms"), (1e6, "us")) if seconds * k >= 0.9995), (1e9, "ns"))
    return f"{seconds * scale:.3g} {unit}"
