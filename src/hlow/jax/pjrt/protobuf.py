"""Writing protobuf's wire format, for the few messages that jaxlib wants."""

from __future__ import annotations

from typing import Any

# By each field's number: an integer, text, a message, a tuple of integers to be packed, or a list of one of those.
Message = dict[int, Any]


def encoded(message: Message) -> bytes:
    parts = []
    for field, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                parts += [_varint(field << 3), _varint(value)]
            else:
                parts += [_varint(field << 3 | 2), delimited(value)]
    return b"".join(parts)


def delimited(value: Message | str | tuple[int, ...]) -> bytes:
    """After its length."""
    if isinstance(value, tuple):
        data = b"".join(map(_varint, value))
    else:
        data = value.encode(errors="replace") if isinstance(value, str) else encoded(value)
    return _varint(len(data)) + data


def _varint(n: int) -> bytes:
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + _varint(n >> 7)
