"""The 128-bit counter behind `rng`, held as two words, the low one first."""

from __future__ import annotations

from hlow.codegen.memory import Pointer
from hlow.ir.dtypes import U64


def draw(counter: Pointer, output: Pointer, delta: int) -> None:
    """Copy the counter to `output`, and advance it."""
    high_step, low_step = divmod(delta % (1 << 128), 1 << 64)
    low, high = counter.load(U64), counter.at(8).load(U64)
    output.store(low)
    output.at(8).store(high)
    counter.store(low + low_step)
    counter.at(8).store(high + high_step + (low + low_step < low).cast(U64))
