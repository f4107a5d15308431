"""The canary's course, on any device: fill the memory, read it back, then compute on every multiprocessor."""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Callable
from typing import NamedTuple

from . import expected
from .device import THREADS, Device, FaultError, UnavailableError

_MIB = 2**20
_LARGEST_PIECE, _SMALLEST_PIECE, _GENTLE_MEMORY = 8192 * _MIB, 16 * _MIB, 256 * _MIB
_ONES = 2**64 - 1
_BLOCKS_PER_UNIT = 4
_TILES = 8
"""The matrix products of one block."""
STARTED = "started"
"""What a canary in another process says as its kernels start."""
_TRIES = 20
"""A GPU places blocks as it likes, so it may take several launches to reach every multiprocessor."""


class Problem(NamedTuple):
    kind: str
    """`wrong`, `unanimous` (every multiprocessor gave the same wrong result), or `unknown`."""
    message: str


class Report(NamedTuple):
    problems: list[Problem]
    free_memory: int = 0
    verified_memory: int = 0
    units: int = 0
    arithmetic: tuple[str, ...] = ()


class _Course:
    def __init__(self, device: Device, gentle: bool) -> None:
        self.device = device
        self.gentle = gentle or device.integrated
        self.blocks = device.units * _BLOCKS_PER_UNIT
        self.problems: list[Problem] = []
        self.kinds = (*expected.ARITHMETIC, *(["matrix"] if device.has("matrix") else []))
        self.reached = device.units
        self.free = device.free_memory()
        self.pieces: dict[int, int] = {}
        # One allocation, for what the kernels take in, the multiprocessor of each block, and the results.
        self.inputs = device.allocate(1024 + self.blocks * (1024 + _TILES * 1024))
        if not self.inputs:
            raise UnavailableError("the GPU has no free memory")
        self.places = self.inputs + 1024
        self.results = self.places + self.blocks * 1024

    def take_memory(self) -> None:
        wanted = min(self.free // 8, _GENTLE_MEMORY) if self.gentle else self.free - max(self.free // 100, 64 * _MIB)
        size = _LARGEST_PIECE
        while (size := min(size, wanted) // _SMALLEST_PIECE * _SMALLEST_PIECE) > 0:
            if address := self.device.allocate(size):
                self.pieces[address] = size
                wanted -= size
            else:
                size //= 2
        if not self.pieces:
            self.problems.append(Problem("unknown", "too little memory is free to be tested"))

    def test_memory(self, seed: int) -> None:
        """The pattern follows from the address, which catches crossed lines, and is then inverted, to try each bit."""
        device = self.device
        for mask in (0, _ONES):
            device.write(self.inputs, struct.pack("<4Q", 0, 0, _ONES, 0))
            for kernel in ("fill", "verify"):
                for address, size in self.pieces.items():
                    device.launch(kernel, 2 * self.blocks, address, size, seed, mask, self.inputs)
            seen, wrong, first, bits = struct.unpack("<4Q", device.read(self.inputs, 32))
            if wrong:
                places = f"{wrong} place{'s' * (wrong > 1)}"
                raise FaultError(f"memory read back wrong in {places}, first at {first:#x}, in the bits {bits:#018x}")
            if seen != sum(self.pieces.values()):
                raise FaultError(f"the GPU read back {seen} bytes of {sum(self.pieces.values())}")

    def compute(self, kernel: str, right: bytes, *arguments: int) -> dict[int, set[bytes]]:
        """What each multiprocessor's blocks gave. `right` is what one block should give."""
        device, size = self.device, len(right)
        answers: dict[int, set[bytes]] = {}
        for _ in range(_TRIES):
            device.write(self.results, bytes(self.blocks * size))  # so that an earlier result cannot pass for this one
            device.launch(kernel, self.blocks, self.places, self.results, *arguments)
            results = device.read(self.results, self.blocks * size)
            for block, (unit,) in enumerate(struct.iter_unpack("<I", device.read(self.places, self.blocks * 4))):
                answers.setdefault(unit, set()).add(results[block * size : (block + 1) * size])
            if len(answers) >= device.units:
                break
        self.reached = min(self.reached, len(answers))
        return answers

    def judge(self, kind: str, answers: dict[int, set[bytes]], right: bytes, part: range = range(16)) -> None:
        """`part` is where this kind's results lie in every 16 bytes."""
        distinct = {answer for given in answers.values() for answer in given}
        if wrong := {answer for answer in distinct if any(answer[at::16] != right[at::16] for at in part)}:
            units = sorted(unit for unit, given in answers.items() if given & wrong)
            where = f"multiprocessor {units[0]}" + (f" and {len(units) - 1} more" if len(units) > 1 else "")
            agreed = len(distinct) == 1
            self.problems.append(Problem("unanimous" if agreed else "wrong", f"wrong {kind} arithmetic on {where}"))

    def test_arithmetic(self, seed: int) -> None:
        repeats = 3 if self.gentle else 101
        right = expected.arithmetic(seed, repeats) * (THREADS // expected.LANES)
        answers = self.compute("arithmetic", right, seed, expected.ROUNDS, repeats, 0)
        for kind, part in expected.ARITHMETIC.items():
            self.judge(kind, answers, right, part)
        if "matrix" in self.kinds:
            factors, product = expected.matrices(seed, 10 * repeats, signed=self.device.exact_on_negatives)
            self.device.write(self.inputs, factors)
            tiles = product * _TILES
            self.judge("matrix", self.compute("matrix", tiles, self.inputs, 10 * repeats), tiles)

    def run(self, soak: float) -> Report:
        end = time.monotonic() + soak
        self.take_memory()
        while True:
            seed = int.from_bytes(os.urandom(8), "little")
            self.test_memory(seed)
            self.test_arithmetic(seed)
            if self.problems or time.monotonic() >= end:
                break
        for address in (*self.pieces, self.inputs):
            self.device.free(address)
        sound = all(problem.kind == "unknown" for problem in self.problems)
        if sound and self.reached < self.device.units:
            self.problems.append(Problem("unknown", f"only {self.reached} of {self.device.units} multiprocessors ran"))
        return Report(self.problems, self.free, sum(self.pieces.values()), self.reached * sound, self.kinds * sound)


def run(
    open_device: Callable[[], Device], gentle: bool, soak: float, on_start: Callable[[], None] = lambda: None
) -> Report:
    """`gentle` spares a GPU that others use. The course is repeated with new values for `soak` seconds.

    `on_start` is called once the kernels are compiled and loaded, before the first of them runs.
    """
    try:
        device = open_device()
        try:
            on_start()
            return _Course(device, gentle).run(soak)
        finally:
            device.close()
    except FaultError as error:
        return Report([Problem("wrong", str(error))])
    except UnavailableError as error:
        return Report([Problem("unknown", str(error))])
