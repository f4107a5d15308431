"""Packs GPU samples into small blocks. Nothing is lost, except that times are rounded to the millisecond."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import msgspec
from msgspec import Struct

from stoker.gpu.health.records import GpuSample


class _GpuColumns(Struct, array_like=True):
    """One GPU's samples, a column for each measure, since values that are alike compress best side by side.

    Blocks are stored in this form, so a new field goes last and needs a default.
    """

    gpu: str
    steps: list[int]
    intervals: list[int]
    """Milliseconds since the previous sample. The first is counted from the epoch."""
    utilisation: list[float | None]
    memory: list[int | None]
    watts: list[float | None]
    celsius: list[float | None]
    throttled: list[tuple[str, ...]]

    def samples(self) -> Iterator[tuple[int, GpuSample]]:
        measures = zip(self.utilisation, self.memory, self.watts, self.celsius, self.throttled, strict=True)
        for step, milliseconds, values in zip(self.steps, accumulate(self.intervals), measures, strict=True):
            yield step, GpuSample(self.gpu, milliseconds / 1000, *values)


def pack(samples: Sequence[tuple[int, GpuSample]]) -> bytes:
    """Compress samples, each paired with the number of its step, into a block."""
    gpus = list(dict.fromkeys(sample.gpu for _, sample in samples))
    all_series = []
    for gpu in gpus:
        gpu_samples = [sample for _, sample in samples if sample.gpu == gpu]
        times = [0, *(round(1000 * sample.at) for sample in gpu_samples)]
        series = _GpuColumns(
            gpu,
            steps=[step for step, sample in samples if sample.gpu == gpu],
            intervals=[later - earlier for earlier, later in pairwise(times)],
            utilisation=[sample.utilisation for sample in gpu_samples],
            memory=[sample.memory for sample in gpu_samples],
            watts=[sample.watts for sample in gpu_samples],
            celsius=[sample.celsius for sample in gpu_samples],
            throttled=[sample.throttled for sample in gpu_samples],
        )
        all_series.append(series)
    order = [gpus.index(sample.gpu) for _, sample in samples]
    return zlib.compress(msgspec.json.encode((order, all_series)))


def unpack(block: bytes) -> list[tuple[int, GpuSample]]:
    """Return a block's samples in the order in which they were packed."""
    order, all_series = msgspec.json.decode(zlib.decompress(block), type=tuple[list[int], list[_GpuColumns]])
    remaining = [series.samples() for series in all_series]
    return [next(remaining[gpu]) for gpu in order]
