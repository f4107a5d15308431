"""What a job's GPUs did over time, with its steps behind the curves."""

from collections.abc import Callable
from statistics import fmean

from msgspec import Struct

from stoker.gpu.findings import Sample
from stoker.gpu.usage import Usage
from stoker.server.web.charts import Chart, Mark, Scale, Stroke, path
from stoker.store.history.queries import Browser
from stoker.store.store import Store
from stoker.wording import duration

_POINTS = 240
_COLOURS = 8


class Telemetry(Struct):
    gpus: list[tuple[str, str]]
    """Each with its style."""
    charts: list[Chart]
    by_step: dict[int, Usage]


class _Measure(Struct):
    title: str
    field: str
    factor: float
    unit: str
    merge: Callable[[list[float]], float] = max
    """How the samples under one point are drawn: a peak must not be averaged away."""


_MEASURES = (
    _Measure("Utilisation", "utilisation", 100, "%", fmean),
    _Measure("Memory", "memory", 2**-30, " GiB"),
    _Measure("Power", "watts", 1, " W"),
    _Measure("Temperature", "celsius", 1, " °C"),
)


def _curves(measure: _Measure, samples: list[Sample], x: Callable[[float], float]) -> dict[str, dict[float, float]]:
    found: dict[str, dict[float, list[float]]] = {}
    for one in samples:
        if (value := getattr(one, measure.field)) is not None:
            place = round(x(one.at) * _POINTS / 100) * 100 / _POINTS
            found.setdefault(one.gpu, {}).setdefault(place, []).append(value * measure.factor)
    return {gpu: {place: measure.merge(values) for place, values in points.items()} for gpu, points in found.items()}


def _chart(measure: _Measure, curves: dict[str, dict[float, float]], styles: dict[str, str]) -> Chart:
    peak = max(max(points.values()) for points in curves.values())
    scale = Scale(0, 100 if measure.unit == "%" else peak)
    strokes = [
        Stroke(path((place, scale.y(value)) for place, value in sorted(points.items())), styles[gpu], gpu)
        for gpu, points in curves.items()
    ]
    ticks = scale.ticks(lambda value: f"{value:g}{measure.unit}")
    return Chart(measure.title, f"peak {peak:.3g}{measure.unit}", ticks, strokes=strokes)


def of_job(store: Store, job: int) -> Telemetry:
    """Steps are placed by their samples, since the clock of another machine may differ from this one."""
    browser = Browser(store.database)
    if not (seen := list(store.health.samples(job))):
        return Telemetry([], [], {})
    samples = [one for _, one in seen]
    start, end = min(one.at for one in samples), max(one.at for one in samples)

    def x(moment: float) -> float:
        return round(min(100, max(0, 100 * (moment - start) / (end - start or 1))), 2)

    by_step: dict[int, Usage] = {}
    began: dict[int, float] = {}
    for step, one in seen:
        if step not in by_step:
            by_step[step], began[step] = Usage(), x(one.at)
        by_step[step].add(one)
    names = {step.number: step.name for step in store.runs.steps(job)}
    edges = sorted((place, step) for step, place in began.items() if step in names)
    bands = [
        Mark(place, width=round(stop - place, 2), label=names[step], title=f"{step}. {names[step]}")
        for (place, step), (stop, _) in zip(edges, [*edges[1:], (100, 0)], strict=False)
    ]
    rules = [Mark(x(one.at), title=one.describe(), style=one.cause) for _, _, one in browser.incidents([job])[:50]]
    ticks = [Mark(share, label=duration((end - start) * share / 100)) for share in (0, 25, 50, 75, 100)]
    styles = {gpu: f"series{n % _COLOURS}" for n, gpu in enumerate(sorted({one.gpu for one in samples}))}
    charts = [_chart(one, curves, styles) for one in _MEASURES if (curves := _curves(one, samples, x))]
    for chart in charts:
        chart.bands, chart.rules, chart.x_ticks = bands, rules, ticks
    return Telemetry(list(styles.items()), charts, by_step)
