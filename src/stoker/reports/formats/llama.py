"""What llama.cpp's tools write: test-backend-ops, the JSON Lines that wrap it in HRX's CI, and llama-bench."""

import re
from collections.abc import Iterable
from typing import IO, Any

from stoker.reports.formats.sink import Sink, number
from stoker.reports.formats.streams import lines

Row = dict[str, Any]

_COLOR = re.compile(r"\x1b\[[0-9;]*m")
_BACKEND = re.compile(r"Backend \d+/\d+(?:: | \()([^\s)]+)")
_CASE = re.compile(r"(?:^|  )([A-Z][\w+.-]*\([^ ]{0,2000}\)):(?: |$)")
_TIMING = re.compile(r" runs - +([\d.]+) us/run")
_TOTAL = re.compile(r"\d (?:tests|backends) passed|^ *Backend \S+: (?:OK|FAIL)")
_NAMING = {
    "n_gpu_layers": "ngl",
    "n_batch": "b",
    "n_ubatch": "ub",
    "flash_attn": "fa",
    "type_k": "ctk",
    "type_v": "ctv",
}
_NO_SETTING = (
    "avg_",
    "stddev_",
    "samples_",
    "build_",
    "test_time",
    "n_prompt",
    "n_gen",
    "n_depth",
    "model_",
    "backends",
)


def _is_true(value: object) -> bool:
    return str(value).lower() in ("1", "true")


def _on(case: str, backend: object) -> str:
    return f"{case} [{backend}]" if backend else case


def read_console(text: IO[str], sink: Sink) -> None:
    """A case's verdict may stand lines after its name, when standard error was mixed in."""
    sink.report.format = "test-backend-ops"
    backend, case, said, unfinished, timed = "", "", "", False, False
    for raw in lines(text):
        line = _COLOR.sub("", raw[:16_384]).rstrip()
        if found := _CASE.search(line):
            case, said, unfinished = _on(found[1], backend), line[: found.start()].strip(), bool(backend)
            line = line[found.end() :]
        elif found := _BACKEND.search(line):
            backend, unfinished = found[1], True
        elif _TOTAL.search(line):
            case, unfinished = "", False
            sink.report.holds_tests |= "0/0 tests passed" in line and not timed
        if not case:
            continue
        if timing := _TIMING.search(line):
            sink.measurement(case, number(timing[1], "us/run"), "us", "lower")
            timed = True
        elif line.endswith("FAIL"):
            sink.test(case, "failed", 0, f"{said} {line.removesuffix('FAIL')}")
        elif line.endswith("OK"):
            sink.test(case, "passed")
        elif "not supported [" in line or "skipping" in line:
            sink.test(case, "skipped")
        elif not line.endswith(("SUPPORTED", "not supported")):
            said = f"{said} {line}"[-16_384:]
            continue
        case = ""
    if unfinished or (case and (sink.report.tests or timed)):
        sink.complain(f"it is cut off in {case}" if case else "it is cut off before its total")


def add_operation(row: Row, sink: Sink) -> None:
    """A row of test-backend-ops' CSV or SQL. The CSV has no `passed` and no timing."""
    case = _on(f"{row['op_name']}({row['op_params']})", row.get("backend_name"))
    supported, error = _is_true(row["supported"]), row.get("error_message", "")
    if row["test_mode"] == "perf" and supported and "time_us" in row:
        sink.measurement(case, number(row["time_us"], "time_us"), "us", "lower")
    elif row["test_mode"] in ("test", "grad"):
        passed = _is_true(row["passed"]) if "passed" in row else not error
        message = f"{row.get('diagnostic', '')} {error}"
        sink.test(case, "skipped" if not supported else "passed" if passed else "failed", 0, message)


def add_hrx(row: Row, sink: Sink) -> None:
    case, status = _on(str(row["case"]), row.get("backend")), str(row.get("status", ""))
    if "time_us" in row:
        sink.measurement(case, number(row["time_us"], "time_us"), "us", "lower")
    elif not _is_true(row.get("supported", not status.startswith("not supported"))):
        sink.test(case, "skipped")
    else:
        passed = _is_true(row["passed"]) if "passed" in row else row["status"] == "OK"
        sink.test(case, "passed" if passed else "failed", 0, status)


def _setting(value: object) -> str:
    """The same in JSON and in CSV."""
    return str(int(value) if isinstance(value, bool) else value)


def varied_settings(rows: Iterable[Row]) -> list[str]:
    """Those that llama-bench was asked to try several values of."""
    values: dict[str, set[str]] = {}
    for row in rows:
        for key, value in row.items():
            if key not in _NAMING and not key.startswith(_NO_SETTING):
                values.setdefault(key, set()).add(_setting(value))
    return sorted(key for key, seen in values.items() if len(seen) > 1)


def add_llama_bench(row: Row, sink: Sink, varied: list[str]) -> None:
    """The name leaves out most settings, or every one that llama.cpp adds would start a new series."""
    prompt, generated, depth = (int(number(row.get(key, 0), key)) for key in ("n_prompt", "n_gen", "n_depth"))
    test = "+".join(f"{kind}{count}" for kind, count in (("pp", prompt), ("tg", generated)) if count)
    keys = {**_NAMING, **{key: key for key in varied}}
    if row.get("backends") == "CPU" or _setting(row.get("n_gpu_layers")) == "0":
        keys["n_threads"] = "n_threads"
    settings = [str(row.get("backends", "")), *(f"{keys[key]}={_setting(row[key])}" for key in keys if key in row)]
    name = f"{row.get('model_type') or row['model_filename']} {test}{f' @ d{depth}' * bool(depth)}"
    sink.measurement(_on(name, " ".join(settings).strip()), number(row["avg_ts"], "avg_ts"), "tokens/s", "higher")
