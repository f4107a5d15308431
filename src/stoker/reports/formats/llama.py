"""Readers for llama.cpp's tools: test-backend-ops, the JSON Lines that wrap it in HRX's CI, and llama-bench."""

import re
from collections.abc import Iterable
from typing import IO

from stoker.reports.builder import BadReportError, ReportBuilder, Row, Rows, parse_number
from stoker.reports.formats.streams import read_lines

_MAX_LLAMA_BENCH_ROWS = 10_000

_COLOR = re.compile(r"\x1b\[[0-9;]*m")
_BACKEND = re.compile(r"Backend \d+/\d+(?:: | \()([^\s)]+)")
_CASE = re.compile(r"(?:^|  )([A-Z][\w+.-]*\([^ ]{0,2000}\)):(?: |$)")
_TIMING = re.compile(r" runs - +([\d.]+) us/run")
_TOTAL = re.compile(r"\d (?:tests|backends) passed|^ *Backend \S+: (?:OK|FAIL)")
_NAMED_SETTINGS = {
    "n_gpu_layers": "ngl",
    "n_batch": "b",
    "n_ubatch": "ub",
    "flash_attn": "fa",
    "type_k": "ctk",
    "type_v": "ctv",
}
"""The settings that are always part of a benchmark's name, with their abbreviations."""
_NON_SETTING_PREFIXES = (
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


def _flag(row: Row, column: str) -> bool:
    word = str(row[column]).strip().lower().removesuffix(".0")
    if word not in ("0", "1", "false", "true"):
        raise BadReportError(f"'{column}' must be 0 or 1, not '{row[column]}'")
    return word in ("1", "true")


def _with_backend(case: str, backend: object) -> str:
    return f"{case} [{backend}]" if backend else case


def read_console(text: IO[str], builder: ReportBuilder) -> None:
    """Read the console output of test-backend-ops.

    A case's result may come several lines after its name, when standard error was mixed in.
    """
    builder.report.format = "test-backend-ops"
    backend = case = diagnostics = ""
    unfinished = timed = False
    for raw in read_lines(text):
        line = _COLOR.sub("", raw[:16_384]).rstrip()
        if found := _CASE.search(line):
            case = _with_backend(found[1], backend)
            diagnostics = line[: found.start()].strip()
            unfinished = bool(backend)
            line = line[found.end() :]
        elif found := _BACKEND.search(line):
            backend, unfinished = found[1], True
        elif _TOTAL.search(line):
            case, unfinished = "", False
            builder.report.holds_tests |= "0/0 tests passed" in line and not timed
        if not case:
            continue
        if timing := _TIMING.search(line):
            builder.add_measurement(case, parse_number(timing[1], "us/run"), "us", "lower")
            timed = True
        elif line.endswith("FAIL"):
            builder.add_test(case, "failed", 0, f"{diagnostics} {line.removesuffix('FAIL')}")
        elif line.endswith("OK"):
            builder.add_test(case, "passed")
        elif "not supported [" in line or "skipping" in line:
            builder.add_test(case, "skipped")
        elif not line.endswith(("SUPPORTED", "not supported")):
            diagnostics = f"{diagnostics} {line}"[-16_384:]
            continue
        case = ""
    if unfinished or (case and (builder.report.tests or timed)):
        builder.add_problem(f"it is cut off in {case}" if case else "it is cut off before its total")


def _add_backend_op(row: Row, builder: ReportBuilder) -> None:
    """Add a row of test-backend-ops' CSV or SQL. The CSV has no `passed` and no timing."""
    case = _with_backend(f"{row['op_name']}({row['op_params']})", row.get("backend_name"))
    supported, error = _flag(row, "supported"), row.get("error_message", "")
    if row["test_mode"] not in ("test", "grad", "perf", "support"):
        raise BadReportError(f"'test_mode' must be test, grad, perf or support, not '{row['test_mode']}'")
    if row["test_mode"] == "perf" and supported and "time_us" in row:
        builder.add_measurement(case, parse_number(row["time_us"], "time_us"), "us", "lower")
    elif row["test_mode"] in ("test", "grad"):
        passed = _flag(row, "passed") if "passed" in row else not row["error_message"]
        message = f"{row.get('diagnostic', '')} {error}"
        if supported:
            builder.add_test(case, "passed" if passed else "failed", 0, message)
        else:
            builder.add_test(case, "skipped", 0, message)


def _add_hrx(row: Row, builder: ReportBuilder) -> None:
    case, status = _with_backend(str(row["case"]), row.get("backend")), str(row.get("status", ""))
    if "time_us" in row:
        builder.add_measurement(case, parse_number(row["time_us"], "time_us"), "us", "lower")
    elif not _flag(row, "supported") if "supported" in row else status.startswith("not supported"):
        builder.add_test(case, "skipped")
    else:
        passed = _flag(row, "passed") if "passed" in row else row["status"] == "OK"
        builder.add_test(case, "passed" if passed else "failed", 0, status)


def _format_setting(value: object) -> str:
    """Format a setting's value the same way whether it came from JSON or from CSV."""
    return str(int(value) if isinstance(value, bool) else value)


def _varied_settings(rows: Iterable[Row]) -> list[str]:
    """Return the settings for which llama-bench was asked to try several values."""
    values: dict[str, set[str]] = {}
    for row in rows:
        for key, value in row.items():
            if key not in _NAMED_SETTINGS and not key.startswith(_NON_SETTING_PREFIXES):
                values.setdefault(key, set()).add(_format_setting(value))
    return sorted(key for key, seen in values.items() if len(seen) > 1)


def _add_llama_bench(row: Row, builder: ReportBuilder, varied: list[str]) -> None:
    """Add a row of llama-bench.

    The name leaves out most settings, or every one that llama.cpp adds would start a new series.
    """
    prompt, generated, depth = (int(parse_number(row.get(key, 0), key)) for key in ("n_prompt", "n_gen", "n_depth"))
    test = "+".join(f"{kind}{count}" for kind, count in (("pp", prompt), ("tg", generated)) if count)
    keys = {**_NAMED_SETTINGS, **{key: key for key in varied}}
    if row.get("backends") == "CPU" or _format_setting(row.get("n_gpu_layers")) == "0":
        keys["n_threads"] = "n_threads"
    settings = [
        str(row.get("backends", "")),
        *(f"{keys[key]}={_format_setting(row[key])}" for key in keys if key in row),
    ]
    name = f"{row.get('model_type') or row['model_filename']} {test}"
    if depth:
        name += f" @ d{depth}"
    builder.add_measurement(
        _with_backend(name, " ".join(settings).strip()), parse_number(row["avg_ts"], "avg_ts"), "tokens/s", "higher"
    )


def read_backend_ops_rows(rows: Rows, builder: ReportBuilder) -> None:
    builder.add_rows(rows, lambda row: _add_backend_op(row, builder))


def read_hrx_rows(rows: Rows, builder: ReportBuilder) -> None:
    builder.add_rows(rows, lambda row: _add_hrx(row, builder))


def read_llama_bench_rows(rows: Rows, builder: ReportBuilder) -> None:
    """Read llama-bench's rows. They are all collected first, since a name depends on which settings vary."""
    collected: list[tuple[str, Row]] = []
    try:
        for located_row in rows:
            if len(collected) == _MAX_LLAMA_BENCH_ROWS:
                raise BadReportError(f"it has more than {_MAX_LLAMA_BENCH_ROWS:,} rows")
            collected.append(located_row)
    finally:
        varied = _varied_settings(row for _, row in collected)
        builder.add_rows(collected, lambda row: _add_llama_bench(row, builder, varied))
