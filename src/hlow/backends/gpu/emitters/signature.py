"""A kernel's parameters and launch dimensions. In XLA: KernelArguments and LaunchDimensions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from hlow.errors import Span


class Parameter(NamedTuple):
    name: str  # for messages
    nbytes: int
    is_written: bool


@dataclass(frozen=True)
class Signature:
    """What a driver must know to launch one of hlow's kernels."""

    name: str
    threads: int
    grid: tuple[int, int]
    buffers: tuple[Parameter, ...]
    shared_sizes: tuple[int, ...]
    repeats: bool = True  # whether its results are promised to be the same on every run
    span: Span | None = None
