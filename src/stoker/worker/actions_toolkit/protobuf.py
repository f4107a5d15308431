"""As much of the protocol buffers wire format as the cache service needs. sccache uses no other encoding.

A schema lists the names of a message's fields in the order of their numbers. `[]` after a name makes it a list.
"""

import io
from collections.abc import Mapping
from typing import Any

_NUMBER, _BYTES = 0, 2


def _read(stream: io.BytesIO, size: int) -> bytes:
    if len(data := stream.read(min(size, 1 << 30))) < size:
        raise ValueError("the message is cut short")
    return data


def _read_number(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        (byte,) = _read(stream, 1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number is too long")


def _number(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _number(value >> 7)


def decode(message: bytes, schema: str) -> dict[str, Any]:
    """Decode a message, skipping any field named `_`. Raise ValueError if it is malformed."""
    stream, names = io.BytesIO(message), dict(enumerate(schema.split(), 1))
    fields: dict[str, Any] = {}
    while stream.tell() < len(message):
        number, kind = divmod(_read_number(stream), 8)
        if kind not in (_NUMBER, _BYTES):
            raise ValueError(f"field {number} is neither a number nor text")
        value, name = _read_number(stream), names.get(number, "_")
        data = _read(stream, value if kind == _BYTES else 0)
        if name.endswith("[]"):
            fields.setdefault(name[:-2], []).append(data.decode())
        elif name != "_":
            fields[name] = data.decode() if kind == _BYTES else value
    return fields


def encode(fields: Mapping[str, object], schema: str) -> bytes:
    message = b""
    for number, name in enumerate(schema.split(), 1):
        match fields.get(name):
            case int(value):
                message += _number(number * 8 + _NUMBER) + _number(value)
            case str(text):
                message += _number(number * 8 + _BYTES) + _number(len(text.encode())) + text.encode()
    return message
