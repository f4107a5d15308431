"""How much of its GPUs a job used."""

from msgspec import Struct

from stoker.gpu.findings import Sample


class Usage(Struct):
    """A summary of a job's GPU samples. A value that no sample reported is None."""

    samples: int = 0
    peak_memory: int | None = None
    """In bytes, on the GPU that used most."""
    peak_watts: float | None = None
    peak_celsius: float | None = None
    throttled_samples: int = 0
    _busy: float = 0
    _measured: int = 0

    def add(self, sample: Sample) -> None:
        self.samples += 1
        self.throttled_samples += bool(sample.throttled)
        if sample.utilisation is not None:
            self._busy += sample.utilisation
            self._measured += 1
        if sample.memory is not None:
            self.peak_memory = max(self.peak_memory or 0, sample.memory)
        if sample.watts is not None:
            self.peak_watts = max(self.peak_watts or 0, sample.watts)
        if sample.celsius is not None:
            self.peak_celsius = max(self.peak_celsius or 0, sample.celsius)

    @property
    def idle(self) -> float | None:
        """The share of the leased GPU time in which no kernel ran."""
        return 1 - self._busy / self._measured if self._measured else None

    @property
    def throttled(self) -> bool:
        """Whether the GPUs were throttled in over a tenth of the samples, enough to skew a benchmark."""
        return 10 * self.throttled_samples > self.samples

    def describe(self) -> str:
        facts = []
        if self.peak_memory is not None:
            facts.append(f"peak {self.peak_memory / 2**30:.1f} GiB")
        if self.idle is not None:
            facts.append(f"{self.idle:.0%} idle")
        if self.throttled:
            facts.append("throttled")
        return ", ".join(facts)
