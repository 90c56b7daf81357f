"""A kernel's parameters and launch dimensions. In XLA: KernelArguments and LaunchDimensions."""

from __future__ import annotations

from typing import NamedTuple

from hlow.errors import Span
from hlow.ir.records import dataclass


class KernelParameter(NamedTuple):
    name: str  # for messages
    nbytes: int
    is_written: bool


@dataclass(frozen=True)
class KernelSignature:
    """What a driver must know to launch one of hlow's kernels."""

    name: str
    threads: int
    grid: tuple[int, int]
    buffers: tuple[KernelParameter, ...]
    shared_sizes: tuple[int, ...]
    is_deterministic: bool = True
    span: Span | None = None
