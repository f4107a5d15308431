"""The canary's tests, on any device: fill the memory, read it back, then compute on every multiprocessor."""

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


class CanaryProblem(NamedTuple):
    """A wrong result, or a reason why the canary could not finish."""

    kind: str
    """`wrong`, `unanimous` (every multiprocessor gave the same wrong result), or `unknown`."""
    message: str


class CanaryReport(NamedTuple):
    """What the canary found, and how much it verified."""

    problems: list[CanaryProblem]
    free_memory: int = 0
    verified_memory: int = 0
    units: int = 0
    arithmetic: tuple[str, ...] = ()


class _CanaryRun:
    """One run of the memory and arithmetic tests on a device."""

    def __init__(self, device: Device, gentle: bool) -> None:
        self.device = device
        self.gentle = gentle or device.integrated
        self.blocks = device.units * _BLOCKS_PER_UNIT
        self.problems: list[CanaryProblem] = []
        self.kinds = (*expected.ARITHMETIC, *(["matrix"] if device.has("matrix") else []))
        self.reached = device.units
        self.free = device.free_memory()
        self.allocations: dict[int, int] = {}
        # One allocation, for what the kernels take in, the multiprocessor of each block, and the results.
        self.inputs = device.allocate(1024 + self.blocks * (1024 + _TILES * 1024))
        if not self.inputs:
            raise UnavailableError("the GPU has no free memory")
        self.unit_ids = self.inputs + 1024
        self.results = self.unit_ids + self.blocks * 1024

    def allocate_test_memory(self) -> None:
        """Allocate nearly all free memory, or only a little if `gentle`, in pieces as large as possible."""
        wanted = min(self.free // 8, _GENTLE_MEMORY) if self.gentle else self.free - max(self.free // 100, 64 * _MIB)
        size = _LARGEST_PIECE
        while min(size, wanted) >= _SMALLEST_PIECE:
            size = min(size, wanted) // _SMALLEST_PIECE * _SMALLEST_PIECE
            if address := self.device.allocate(size):
                self.allocations[address] = size
                wanted -= size
            else:
                size //= 2
        if not self.allocations:
            self.problems.append(CanaryProblem("unknown", "too little memory is free to be tested"))

    def test_memory(self, seed: int) -> None:
        """Write and verify a pattern, and then its inverse, to try each bit.

        The pattern depends on the address, which catches crossed address lines.
        """
        device = self.device
        for mask in (0, _ONES):
            device.write(self.inputs, struct.pack("<4Q", 0, 0, _ONES, 0))
            for kernel in ("fill", "verify"):
                for address, size in self.allocations.items():
                    device.launch(kernel, 2 * self.blocks, address, size, seed, mask, self.inputs)
            seen, wrong, first, bits = struct.unpack("<4Q", device.read(self.inputs, 32))
            if wrong:
                places = "1 place" if wrong == 1 else f"{wrong} places"
                raise FaultError(f"memory read back wrong in {places}, first at {first:#x}, in the bits {bits:#018x}")
            if seen != sum(self.allocations.values()):
                raise FaultError(f"the GPU read back {seen} bytes of {sum(self.allocations.values())}")

    def compute(self, kernel: str, correct: bytes, *arguments: int) -> dict[int, set[bytes]]:
        """Run a kernel and return each multiprocessor's results. `correct` is what one block should give."""
        device, size = self.device, len(correct)
        answers: dict[int, set[bytes]] = {}
        for _ in range(_TRIES):
            device.write(self.results, bytes(self.blocks * size))  # so that an earlier result cannot pass for this one
            device.launch(kernel, self.blocks, self.unit_ids, self.results, *arguments)
            results = device.read(self.results, self.blocks * size)
            for block, (unit,) in enumerate(struct.iter_unpack("<I", device.read(self.unit_ids, self.blocks * 4))):
                answers.setdefault(unit, set()).add(results[block * size : (block + 1) * size])
            if len(answers) >= device.units:
                break
        self.reached = min(self.reached, len(answers))
        return answers

    def compare_results(
        self, kind: str, answers: dict[int, set[bytes]], correct: bytes, part: range = range(16)
    ) -> None:
        """Record a problem if any result is wrong. `part` is where this kind's results lie in every 16 bytes."""
        distinct = {answer for given in answers.values() for answer in given}
        if wrong := {answer for answer in distinct if any(answer[at::16] != correct[at::16] for at in part)}:
            units = sorted(unit for unit, given in answers.items() if given & wrong)
            where = f"multiprocessor {units[0]}" + (f" and {len(units) - 1} more" if len(units) > 1 else "")
            unanimous = len(distinct) == 1
            self.problems.append(
                CanaryProblem("unanimous" if unanimous else "wrong", f"wrong {kind} arithmetic on {where}")
            )

    def test_arithmetic(self, seed: int) -> None:
        repeats = 3 if self.gentle else 101
        correct = expected.arithmetic(seed, repeats) * (THREADS // expected.LANES)
        answers = self.compute("arithmetic", correct, seed, expected.ROUNDS, repeats, 0)
        for kind, part in expected.ARITHMETIC.items():
            self.compare_results(kind, answers, correct, part)
        if "matrix" in self.kinds:
            factors, product = expected.matrices(seed, 10 * repeats, signed=self.device.exact_on_negatives)
            self.device.write(self.inputs, factors)
            tiles = product * _TILES
            self.compare_results("matrix", self.compute("matrix", tiles, self.inputs, 10 * repeats), tiles)

    def run(self, soak: float) -> CanaryReport:
        end = time.monotonic() + soak
        self.allocate_test_memory()
        while True:
            seed = int.from_bytes(os.urandom(8), "little")
            self.test_memory(seed)
            self.test_arithmetic(seed)
            if self.problems or time.monotonic() >= end:
                break
        for address in (*self.allocations, self.inputs):
            self.device.free(address)
        passed = all(problem.kind == "unknown" for problem in self.problems)
        if passed and self.reached < self.device.units:
            self.problems.append(
                CanaryProblem("unknown", f"only {self.reached} of {self.device.units} multiprocessors ran")
            )
        verified_memory = sum(self.allocations.values())
        if not passed:
            return CanaryReport(self.problems, self.free, verified_memory)
        return CanaryReport(self.problems, self.free, verified_memory, self.reached, self.kinds)


def run(
    open_device: Callable[[], Device], gentle: bool, soak: float, on_start: Callable[[], None] = lambda: None
) -> CanaryReport:
    """Run the canary, repeating it with new values for `soak` seconds. `gentle` spares a GPU that others use.

    `on_start` is called once the kernels are compiled and loaded, before the first of them runs.
    """
    try:
        device = open_device()
        try:
            on_start()
            return _CanaryRun(device, gentle).run(soak)
        finally:
            device.close()
    except FaultError as error:
        return CanaryReport([CanaryProblem("wrong", str(error))])
    except UnavailableError as error:
        return CanaryReport([CanaryProblem("unknown", str(error))])
