"""Literals, from text. A constant may be most of a gigabyte, so it is read a piece at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlow.errors import ArgumentError, DeviceError, ParseError, Span, counted
from hlow.frontends.lexer import without_comments
from hlow.frontends.patterns import regex
from hlow.ir import DType, Shape

_PIECE = 1 << 20  # characters
_NAN = regex(r"nan\((0x[0-9a-fA-F]++)\)")
_TRUTH = {"true": 1, "false": 0}
_NO_BRACKETS = str.maketrans("[]{}()", "      ")
# Leaves the brackets and commas, with an x for each character of a number.
_MARKS = bytes(dict(zip(b"[]{}(),", b"[][](),")).get(byte, ord("x")) for byte in range(256))


class StandIns:
    """Random values for the constants that a dump left out, if the user allows them by giving a seed."""

    def __init__(self, seed: int | None = None) -> None:
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise ArgumentError(f"a seed must be a whole number, 0 or more, not {seed!r:.80}")
        self.seed = seed
        self.count = 0

    def next(self, shape: Shape, span: Span) -> NDArray[Any]:
        """The values depend on the constant's place in the order, not in the text, which differs between savings."""
        if self.seed is None:
            message = "this constant was elided when the program was printed; print it with its large constants"
            raise ParseError(f"{message}, or use `hlow run --random` or `seed=` to make up values", span)
        self.count += 1
        try:
            return random_array(shape, np.random.default_rng([self.seed, 0, self.count]))
        except MemoryError:
            raise DeviceError(f"out of memory for a constant of {shape}", span) from None


def random_array(shape: Shape, generator: np.random.Generator) -> NDArray[Any]:
    """Normal floats, or integers small enough for any type and most uses as an index."""
    if shape.dtype.kind in "psu":
        values: Any = generator.integers(0, min(shape.dtype.max, 7), shape.dims, endpoint=True)
    else:
        values = generator.standard_normal(shape.dims)
        if shape.dtype.is_complex:
            values = values + 1j * generator.standard_normal(shape.dims)
    return np.asarray(values).astype(shape.dtype.numpy)


def parse_array(text: str, shape: Shape, span: Span) -> NDArray[Any]:
    """Numbers nested in brackets or braces to match `shape`; a complex number is a pair in parentheses."""
    text, dtype = without_comments(text), shape.dtype
    if "nan(" in text:
        text = _NAN.sub(r"nan:\1", text)  # so that the only parentheses are those of complex numbers
    wanted = 2 * shape.size if dtype.is_complex else shape.size
    found = text.count(",") + 1 if text.strip("[]{}, \t\n") else 0
    if found != wanted:
        raise ParseError(f"expected {counted(wanted, 'number')} for {shape}, not {found}", span)
    if not wanted:
        return np.empty(shape.dims, dtype.numpy)
    if shape.rank and not _is_nested_as(text, shape):
        raise ParseError(f"the brackets of this constant do not match {shape}", span)
    read = _floats if dtype.kind in "fc" else _integers
    try:
        parts = [read(piece.translate(_NO_BRACKETS).split(","), dtype.real) for piece in _pieces(text)]
    except ValueError as error:
        raise ParseError(f"expected {dtype} elements: {str(error)[:120]}", span) from None
    return (parts[0] if len(parts) == 1 else np.concatenate(parts)).view(dtype.numpy).reshape(shape.dims)


def hex_bytes(quoted: Span) -> bytearray:
    """The bytes of a string such as "0x00FF"."""
    text, start, end = quoted.source.text, quoted.start + 3, quoted.end - 1
    try:
        if start <= end and text.startswith('"0x', quoted.start) and text[end] == '"':
            data = bytearray()
            for first in range(start, end, _PIECE):
                data += bytes.fromhex(text[first : min(first + _PIECE, end)])
            return data
    except ValueError:
        pass
    raise ParseError('expected "0x" and pairs of hexadecimal digits, in quotes', quoted)


def from_bytes(data: bytes | bytearray, shape: Shape, span: Span) -> NDArray[Any]:
    """Little-endian elements: all of them, or a scalar for all."""
    dtype, raw = shape.dtype, np.frombuffer(data, np.uint8)
    if dtype is DType.PRED and len(data) == (shape.size + 7) // 8 and len(data) != shape.size:
        raw = np.unpackbits(raw, count=shape.size, bitorder="little")
    elif dtype is DType.PRED:
        raw = (raw != 0).view(np.uint8)
    elif dtype.bits < 8:
        raw = raw & np.uint8((1 << dtype.bits) - 1)
    if len(raw) not in (shape.nbytes, dtype.itemsize):
        raise ParseError(f"expected {shape.nbytes} bytes for {shape}, not {len(data)}", span)
    return raw.view(dtype.numpy).reshape(shape.dims if len(raw) == shape.nbytes else ())


def _pieces(text: str) -> Iterator[str]:
    """The text, cut at some of its commas, which are dropped."""
    start = 0
    while (comma := text.find(",", start + _PIECE)) >= 0:
        yield text[start:comma]
        start = comma + 1
    yield text[start:]


def _is_nested_as(text: str, shape: Shape) -> bool:
    outlines = []
    for piece in _pieces(text):
        marks = piece.encode(errors="replace").translate(_MARKS, b" \t\n")
        if b"x[" in marks or b"]x" in marks or b"x(" in marks or b")x" in marks:
            return False
        outlines.append(marks.translate(None, b"x"))
    wanted = b"(,)" if shape.dtype.is_complex else b""
    for size in reversed(shape.dims):
        wanted = b"[" + (wanted + b",") * (size - 1) + wanted + b"]"
    return b",".join(outlines) == wanted


def _integers(words: list[str], dtype: DType) -> NDArray[Any]:
    try:
        values = list(map(int, words))
    except ValueError:
        values = [_TRUTH[x] if x in _TRUTH else int(x, 16 if "x" in x else 10) for x in map(str.strip, words)]
    # MLIR's integers have no sign, so one may be written as its unsigned bits.
    for value in (min(values), max(values)):
        if not dtype.min <= value < 1 << dtype.bits:
            raise ValueError(f"{value} is out of range")
    mask = (1 << dtype.bits) - 1
    return np.array([value & mask for value in values], f"u{dtype.itemsize}")


def _floats(words: list[str], dtype: DType) -> NDArray[Any]:
    try:
        exact, numbers = {}, list(map(float, words))
    except ValueError:
        exact = {i: _float_bits(word.strip(), dtype) for i, word in enumerate(words) if "x" in word}
        numbers = [0.0 if i in exact else float(word) for i, word in enumerate(words)]
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.array(numbers).astype(dtype.numpy)
    for i, bits in exact.items():
        values.view(f"u{dtype.itemsize}")[i] = bits
    return values


def _float_bits(word: str, dtype: DType) -> int:
    """MLIR gives a float's bits in hex, and HLO a NaN's payload."""
    nan, _, digits = word.rpartition(":")
    bits, limit = int(digits, 16), 1 << (dtype.finfo.nmant if nan else dtype.bits)
    least = 1 if nan else 0  # with no payload, it would be an infinity
    if not least <= bits < limit or nan not in ("", "nan", "+nan", "-nan"):
        raise ValueError(f"{digits} is out of range")
    if not nan:
        return bits
    sign = 1 << (dtype.bits - 1)
    return int((sign if nan == "-nan" else 0) | (sign - limit) | bits)
