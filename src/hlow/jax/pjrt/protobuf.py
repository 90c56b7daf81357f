"""Writing protobuf's wire format, for the few messages that jaxlib wants."""

from __future__ import annotations

from typing import Any

Message = dict[int, Any]  # by each field's number: an integer, text, a message, or a list of one of those


def encoded(message: Message) -> bytes:
    parts = []
    for field, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                parts += [_varint(field << 3), _varint(value)]
            else:
                data = value.encode(errors="replace") if isinstance(value, str) else encoded(value)
                parts += [_varint(field << 3 | 2), _varint(len(data)), data]
    return b"".join(parts)


def _varint(n: int) -> bytes:
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + _varint(n >> 7)
