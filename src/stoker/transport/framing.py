"""Cuts a byte stream into messages.

A frame is a header (the body's length, then a sequence number) and a MessagePack body. An agent numbers the events of
its job from 1, so that an engine can recognise one that it has received before.
"""

import struct

HEADER = struct.Struct("!IQ")
MAX_FRAME = 256 * 1024 * 1024
READ_SIZE = 120 * 1024
"""For a socket of frames. The C library would map, and then unmap, a buffer of 128 KiB or more for each read."""


def frame(body: bytes, number: int = 0) -> bytes:
    return HEADER.pack(len(body), number) + body


class FrameDecoder:
    """Cuts a stream into (number, body) pairs."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        self._buffer += data
        frames = []
        while len(self._buffer) >= HEADER.size:
            length, number = HEADER.unpack_from(self._buffer)
            if length > MAX_FRAME:
                raise ConnectionError(f"a message of {length:,} bytes is past the limit")
            if len(self._buffer) < (end := HEADER.size + length):
                break
            frames.append((number, bytes(self._buffer[HEADER.size : end])))
            del self._buffer[:end]
        return frames
