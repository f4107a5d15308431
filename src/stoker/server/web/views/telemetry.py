"""Charts of what a job's GPUs did over time, with the job's steps behind the curves."""

from collections.abc import Callable
from statistics import fmean

from msgspec import Struct

from stoker.gpu.health.records import GpuSample, UsageSummary
from stoker.server.web.views.charts import Chart, Mark, Stroke, VerticalScale, svg_path
from stoker.store.history.queries import HistoryQueries
from stoker.store.store import Store
from stoker.wording import format_duration, format_number

_POINTS = 240
_COLOURS = 8


class JobTelemetry(Struct):
    """The content of a job's GPUs tab: the charts, and the usage in each step."""

    gpus: list[tuple[str, str]]
    """Each GPU, with the CSS class of its curves."""
    charts: list[Chart]
    by_step: dict[int, UsageSummary]


class _Measure(Struct):
    """One quantity that gets a chart, and the field of a sample that holds it."""

    title: str
    field: str
    factor: float
    unit: str
    merge: Callable[[list[float]], float] = max
    """Combines the samples that fall on one point. A peak must not be averaged away."""


_MEASURES = (
    _Measure("Utilisation", "utilisation", 100, "%", fmean),
    _Measure("Memory", "memory", 2**-30, " GiB"),
    _Measure("Power", "watts", 1, " W"),
    _Measure("Temperature", "celsius", 1, " °C"),
)


def _curves(measure: _Measure, samples: list[GpuSample], x: Callable[[float], float]) -> dict[str, dict[float, float]]:
    """Return each GPU's curve, as values by horizontal position."""
    found: dict[str, dict[float, list[float]]] = {}
    for sample in samples:
        if (value := getattr(sample, measure.field)) is not None:
            position = round(x(sample.at) * _POINTS / 100) * 100 / _POINTS
            found.setdefault(sample.gpu, {}).setdefault(position, []).append(value * measure.factor)
    return {
        gpu: {position: measure.merge(values) for position, values in points.items()} for gpu, points in found.items()
    }


def _chart(measure: _Measure, curves: dict[str, dict[float, float]], styles: dict[str, str]) -> Chart:
    peak = max(max(points.values()) for points in curves.values())
    scale = VerticalScale(0, 100 if measure.unit == "%" else peak)
    strokes = [
        Stroke(svg_path((position, scale.y(value)) for position, value in sorted(points.items())), styles[gpu], gpu)
        for gpu, points in curves.items()
    ]
    ticks = scale.ticks(measure.unit)
    return Chart(measure.title, f"peak {format_number(peak, 3)}{measure.unit}", ticks, strokes=strokes)


def job_telemetry(store: Store, job: int) -> JobTelemetry:
    """Chart a job's samples.

    Steps are placed by their samples, since another machine's clock may differ from this one's.
    """
    history = HistoryQueries(store.database)
    if not (samples_by_step := list(store.gpu_health.samples(job))):
        return JobTelemetry([], [], {})
    samples = [sample for _, sample in samples_by_step]
    start, end = min(sample.at for sample in samples), max(sample.at for sample in samples)

    def x(moment: float) -> float:
        return round(min(100, max(0, 100 * (moment - start) / (end - start or 1))), 2)

    by_step: dict[int, UsageSummary] = {}
    step_starts: dict[int, float] = {}
    for step, sample in samples_by_step:
        if step not in by_step:
            by_step[step], step_starts[step] = UsageSummary(), x(sample.at)
        by_step[step].add(sample)
    names = {step.number: step.name for step in store.runs.steps(job)}
    edges = sorted((position, step) for step, position in step_starts.items() if step in names)
    bands = [
        Mark(position, width=round(stop - position, 2), label=names[step], title=f"{step}. {names[step]}")
        for (position, step), (stop, _) in zip(edges, [*edges[1:], (100, 0)], strict=False)
    ]
    incidents = history.incidents([job])[:50]
    rules = [Mark(x(incident.at), title=incident.describe(), style=incident.cause) for _, _, incident in incidents]
    ticks = [Mark(share, label=format_duration((end - start) * share / 100)) for share in (0, 25, 50, 75, 100)]
    styles = {gpu: f"series{n % _COLOURS}" for n, gpu in enumerate(sorted({sample.gpu for sample in samples}))}
    charts = []
    for measure in _MEASURES:
        if curves := _curves(measure, samples, x):
            charts.append(_chart(measure, curves, styles))
    for chart in charts:
        chart.bands, chart.rules, chart.x_ticks = bands, rules, ticks
    return JobTelemetry(list(styles.items()), charts, by_step)
