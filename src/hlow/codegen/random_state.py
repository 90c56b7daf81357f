"""The 128-bit counter behind `rng`, held as two words, the low one first."""

from __future__ import annotations

from collections.abc import Callable

from hlow.ir.dtypes import U64
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


def _add(word: Pointer, step: Value) -> Value:
    old = word.load(U64)
    word.store(old + step)
    return old


def draw(counter: Pointer, output: Pointer, delta: int, add: Callable[[Pointer, Value], Value] = _add) -> None:
    """Copy the counter to `output`, and advance it. `add` adds to a word, and gives what was there."""
    high_step, low_step = divmod(delta % (1 << 128), 1 << 64)
    low = add(counter, counter.k.constant(low_step, U64))
    high = add(counter.at(8), (low + low_step < low).cast(U64) + high_step)
    output.store(low)
    output.at(8).store(high)
