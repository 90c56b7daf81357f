"""Vector shuffles: extracting, concatenating, interleaving, transposing in registers, and horizontal reduction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from hlow.indexing.rounding import power_below
from hlow.llvm.values import Value


def shuffle(x: Value, y: Value | None, picks: Iterable[int]) -> Value:
    """The lanes that `picks` names, counting through `x` and then `y`. A pick of -1 may hold anything."""
    picks, k = tuple(picks), x.kernel
    if picks == tuple(range(x.lanes)):
        return x
    if len(picks) == 1:
        return x.lane(max(picks[0], 0)) if y is None or picks[0] < x.lanes else y.lane(picks[0] - x.lanes)
    other = k.poison(x.dtype, x.lanes) if y is None else y
    text = f"shufflevector {_as_vector(x)}, {_as_vector(other)}, {_mask(picks)}"
    return k.pure(x.dtype, len(picks), text, x, other)


@lru_cache(maxsize=1024)
def _mask(picks: tuple[int, ...]) -> str:
    return f"<{len(picks)} x i32> <{', '.join([f'i32 {pick}' if pick >= 0 else 'i32 poison' for pick in picks])}>"


def _as_vector(x: Value) -> str:
    if x.lanes > 1:
        return str(x)
    return f"<1 x {x.type}> {x.kernel.pure(x.dtype, 1, f'bitcast {x} to <1 x {x.type}>', x).name}"


def part(x: Value, start: int, count: int) -> Value:
    """Some neighbouring lanes. A scalar stands for any number of them."""
    return x if x.lanes in (1, count) else shuffle(x, None, range(start, start + count))


def widened(x: Value, lanes: int) -> Value:
    """`x` in the first lanes of a longer vector."""
    return x if x.lanes == lanes else shuffle(x, None, [*range(x.lanes), *[-1] * (lanes - x.lanes)])


def join(parts: Sequence[Value]) -> Value:
    """One vector with the lanes of all the parts."""
    if len(parts) == 1:
        return parts[0]
    half = power_below(len(parts) - 1)
    x, y = join(parts[:half]), join(parts[half:])
    width = max(x.lanes, y.lanes)
    return shuffle(widened(x, width), widened(y, width), [*range(x.lanes), *range(width, width + y.lanes)])


def interleave(parts: Sequence[Value]) -> Value:
    """The first lane of each part, then the second of each, and so on."""
    lanes = parts[0].lanes
    return shuffle(join(parts), None, [i * lanes + lane for lane in range(lanes) for i in range(len(parts))])


def split(x: Value, count: int) -> list[Value]:
    """`x` as `count` equal vectors."""
    size = x.lanes // count
    return [part(x, i * size, size) for i in range(count)]


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square tile whose side is a power of two.

    Each round interleaves pairs of rows. It works within 16-byte groups, and then on whole groups, because those
    are the shuffles that x86 and NEON have single instructions for.
    """
    side = len(rows)
    group = min(side, max(1, 16 // rows[0].dtype.itemsize))
    blocks = [_interleaved(rows[top : top + group], 1, group) for top in range(0, side, group)]
    stripes = [_interleaved([block[i] for block in blocks], group, side) for i in range(group)]
    return [stripes[column % group][column // group] for column in range(side)]


def _interleaved(rows: Sequence[Value], unit: int, span: int) -> list[Value]:
    """Transpose the matrices, of elements `unit` lanes wide, that each `span` lanes of the rows form."""
    lanes, half = rows[0].lanes, len(rows) // 2
    low = [
        start + offset + second + lane
        for start in range(0, lanes, span)
        for offset in range(0, span // 2, unit)
        for second in (0, lanes)
        for lane in range(unit)
    ]
    high = [pick + span // 2 for pick in low]
    for _ in range(len(rows).bit_length() - 1):
        rows = [shuffle(rows[i], rows[i + half], picks) for i in range(half) for picks in (low, high)]
    return list(rows)


def reduce_lanes(
    values: Sequence[Value], combine: Callable[[list[Value], list[Value]], Sequence[Value]], lanes: int = 1
) -> list[Value]:
    """A horizontal reduction: combine the upper half with the lower until `lanes` are left, so by a power of two."""
    while (half := values[0].lanes // 2) >= lanes:
        low, high = ([part(x, start, half) for x in values] for start in (0, half))
        values = [x.splat(half) for x in combine(low, high)]
    return list(values)
