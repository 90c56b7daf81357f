"""Threefry and Philox, with their bits laid out as XLA does. In XLA: RngBitGeneratorExpander and RngExpander.

See Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlow.decompositions.casts import bitcast, from_bits
from hlow.decompositions.floats import cos, log1p, sqrt
from hlow.errors import UnsupportedError
from hlow.indexing.rounding import ceil_div
from hlow.ir import Dims, Node, Op, Shape, TupleShape, build, make
from hlow.ir.build import convert, select
from hlow.ir.dtypes import PRED, U32, U64, DType

_THREEFRY_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_RNG_KEY = 0x243F6A8885A308D3  # any key would do: each `rng` takes its own stretch of one counter


def _halves(word: Node) -> list[Node]:
    return [convert(word, U32), convert(word >> 32, U32)]


def _joined(low: Node, high: Node) -> Node:
    return convert(low, U64) | convert(high, U64) << 32


def threefry_2x32(key: Sequence[Node], counter: Sequence[Node]) -> list[Node]:
    keys = [*key, key[0] ^ key[1] ^ _THREEFRY_PARITY]
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for injection in range(1, 6):
        for distance in _THREEFRY_ROTATIONS[(injection - 1) % 2]:
            x = x + y
            y = x ^ (y << distance | y >> 32 - distance)
        x, y = x + keys[injection % 3], y + (keys[(injection + 1) % 3] + injection)
    return [x, y]


def _philox_4x32(key: Sequence[Node], counter: Sequence[Node]) -> list[Node]:
    (a, b, c, d), (m, n) = counter, _PHILOX_MULTIPLIERS
    for _ in range(10):
        a, b, c, d = c.apply(Op.MULHI, n) ^ b ^ key[0], c * n, a.apply(Op.MULHI, m) ^ d ^ key[1], a * m
        key = [word + step for word, step in zip(key, _PHILOX_KEY_STEPS)]
    return [a, b, c, d]


def _interleaved(parts: Sequence[Node], axis: int, length: int) -> Node:
    """The first `length` along `axis` of one element from each part in turn."""
    dims = list(parts[0].dims)
    dims[axis] *= len(parts)
    return build.slice_along(build.reshape(build.stack(parts, axis + 1), dims), axis, 0, length)


def _threefry(key: Node, counter: Node, dims: Dims, wide: bool) -> tuple[Node, list[Node]]:
    """Random u64s if `wide`, else u32s, and the new counter."""
    blocks = list(dims or (1,))
    # A block gives two u32s, which go side by side along the first even axis, or else the first longest.
    axis = next((d for d, n in enumerate(blocks) if n % 2 == 0), blocks.index(max(blocks)))
    length = blocks[axis]
    blocks[axis] = length if wide else (length + 1) // 2
    count = math.prod(blocks)
    words = threefry_2x32(_halves(key), _halves(counter + build.reshape(build.iota([count], 0, U64), blocks)))
    return build.reshape(_joined(*words) if wide else _interleaved(words, axis, length), dims), [counter + count]


def _philox(key: Node, low: Node, high: Node, dims: Dims, wide: bool) -> tuple[Node, list[Node]]:
    """As `_threefry`, with a counter of 128 bits."""

    def advanced(steps: Node | int) -> list[Node]:
        new = low + steps
        return [new, select(new < low, high + 1, high)]

    size = math.prod(dims)
    count = ceil_div(size, 2 if wide else 4)
    words = _philox_4x32(
        _halves(key), [half for word in advanced(build.iota([count], 0, U64)) for half in _halves(word)]
    )
    if wide:
        words = [_joined(*words[:2]), _joined(*words[2:])]
    return build.reshape(_interleaved(words, 0, size), dims), advanced(count)


def rng_bit_generator(node: Node) -> Node:
    """The state is a key and a counter, 64 bits each. Philox, the default, may have 64 more bits of counter."""
    assert isinstance(node.type, TupleShape)
    state, result = node.type.leaves()
    state_bits = state.size * state.dtype.bits
    if state_bits not in (128, 192):
        raise UnsupportedError(f"rng-bit-generator needs a state of 128 or 192 bits, not {state}", node.span)
    key, *counter = build.scalars(bitcast(node.operands[0], Shape(U64, [state_bits // 64])))
    wide = result.dtype.bits == 64
    if node.attrs["algorithm"] == "rng_three_fry":
        bits, new = _threefry(key, counter[0], result.dims, wide)
    else:
        bits, new = _philox(key, counter[0], [*counter, key][1], result.dims, wide)
    counter[: len(new)] = new[: len(counter)]
    return build.tuple_of([bitcast(build.stack([key, *counter], 0), state), from_bits(bits, result.dtype)])


def _fresh_bits(dims: Dims, wide: bool) -> Node:
    low, high = build.scalars(make(Op.RNG_GET_AND_UPDATE_STATE, delta=math.prod(dims)))
    return _philox(build.constant(_RNG_KEY, U64), low, high, dims, wide)[0]


def _unit_interval(bits: Node, dtype: DType) -> Node:
    """Evenly spaced floats in [0, 1)."""
    digits = int(dtype.finfo.nmant) + 1
    return convert(bits >> bits.dtype.bits - digits, dtype) / float(1 << digits)


def rng(node: Node) -> Node:
    """Uniform numbers in [a, b), or normal ones of mean a and deviation b."""
    dtype, dims, wide = node.dtype.accumulator, node.dims, node.dtype.bits == 64
    if not dtype.is_float:
        # 64 bits for every width, so that the remainder's bias stays out of sight.
        a, b = (convert(x, U64) for x in node.operands)
        span = b - a + int(dtype is PRED)  # as in XLA, since a pred has no bound above true
        offset = _fresh_bits(dims, wide=True).apply(Op.REMAINDER, span.apply(Op.MAXIMUM, 1))
        return convert(a + offset, dtype)
    a, b = (convert(x, dtype) for x in node.operands)
    if node.attrs["distribution"] == "rng_uniform":
        u = _unit_interval(_fresh_bits(dims, wide), dtype)
        value = convert(a * (1 - u) + b * u, node.dtype)  # b - a could overflow
        low, high = node.operands
        return select((value >= high) | (value < low), low, value)  # rounding may reach the open end
    u, v = (_unit_interval(_fresh_bits(dims, wide), dtype) for _ in range(2))
    return convert(a + b * (sqrt(-2 * log1p(-u)) * cos(2 * math.pi * v)), node.dtype)  # Box and Muller
