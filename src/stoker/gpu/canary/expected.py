"""What the kernels must give, worked out with Python's integers. A corrupt result is seldom a NaN, so all is exact."""

from __future__ import annotations

import random
import struct

LANES = 64
"""Threads that differ by this many start from the same value."""
ROUNDS = 64
ARITHMETIC = {"integer": range(4), "float32": range(4, 8), "float64": range(8, 16)}
"""The parts of one thread's result."""

_32, _64 = 2**32 - 1, 2**64 - 1


def _fma32(a: int, b: int, c: int) -> int:
    """The bits of a * b + c, for numbers from 1 to 2 given by their fractions. A double holds the sum exactly."""
    one = 1 << 23
    return int.from_bytes(struct.pack("<f", ((one | a) * (one | b) + ((one | c) << 23)) / 2**46), "little")


def _fma64(a: int, b: int, c: int) -> int:
    """Python rounds a quotient of integers once, to the nearest, as the GPU rounds."""
    one = 1 << 52
    return int.from_bytes(struct.pack("<d", ((one | a) * (one | b) + ((one | c) << 52)) / 2**104), "little")


def _lane(x: int, repeats: int) -> bytes:
    y = single = double = 0
    for _ in range(ROUNDS):
        x = (x * 1664525 + 1013904223) & _32
        x ^= x >> 15
        y = (y * 5 + (x * 0x9E3779B1 >> 32)) & _32
        single = (single * 5 + _fma32(x >> 9, single & 0x7FFFFF, y >> 9)) & _32
        double = (double * 5 + _fma64((x << 32 | y) >> 12, double & (2**52 - 1), (y << 32 | x) >> 12)) & _64
    return struct.pack("<IIQ", (x ^ y) * repeats & _32, single * repeats & _32, double * repeats & _64)


def arithmetic(seed: int, repeats: int) -> bytes:
    """The results of the first `LANES` threads."""
    return b"".join(_lane((seed + lane) & _32, repeats) for lane in range(LANES))


def matrices(seed: int, repeats: int, signed: bool = True) -> tuple[bytes, bytes]:
    """Two 16 x 16 matrices of halves, the second by columns; and `repeats` times their product, as singles by rows.

    The entries are whole and small, so up to 1024 repeats no sum is ever rounded, in whatever order it is made.
    """
    values = random.Random(seed).choices(range(-32 if signed else 0, 32), k=512)
    vectors = [values[start : start + 16] for start in range(0, 512, 16)]
    product = [repeats * sum(map(int.__mul__, row, column)) for row in vectors[:16] for column in vectors[16:]]
    return struct.pack("<512e", *values), struct.pack("<256f", *product)
