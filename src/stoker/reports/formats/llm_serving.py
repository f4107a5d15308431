"""The reader for the benchmarks of vLLM and SGLang. Each writes one flat JSON object for a run."""

import re
from typing import IO

from stoker.reports.builder import ReportBuilder, Row
from stoker.reports.formats.registry import LLM_BENCHMARKS
from stoker.reports.formats.streams import JsonStream
from stoker.reports.numbers import to_float
from stoker.results.model import BetterDirection

_METRICS: list[tuple[re.Pattern[str], str, BetterDirection]] = [
    (re.compile(r"request_(through|good)put|requests_per_second"), "requests/s", "higher"),
    (re.compile(r"(input|output|total|total_token|overall|prefill|median_decode)_throughput"), "tokens/s", "higher"),
    (re.compile(r"tokens_per_second"), "tokens/s", "higher"),
    (re.compile(r"(mean|median|p[\d.]+)_(ttft|tpot|itl|e2el|e2e_latency)_ms"), "ms", "lower"),
    (re.compile(r"((avg|total|prefill|median_decode)_)?latency|last_ttft"), "s", "lower"),
]
_SETTINGS = """label tag run_name backend dataset_name num_prompts num_requests successful_requests request_rate
    max_concurrency batch_size input_len output_len random_input_len random_output_len""".split()
"""The settings that are part of a benchmark's name. Others are left out, or each new one would start a new series."""


def _model(run: Row) -> str:
    server = run.get("server_info")
    return str(run.get("model_id") or (isinstance(server, dict) and server.get("model_path")) or "")


def _add_run(tool: str, run: Row, builder: ReportBuilder) -> None:
    subject = f"{tool} {_model(run)}".strip()
    settings = " ".join(f"{key}={run[key]}" for key in _SETTINGS if run.get(key) not in (None, ""))
    if run.get("completed") == 0:
        builder.add_problem(f"every request of {subject} failed")
        return
    if run.get("failed"):
        builder.add_problem(f"{run['failed']} of the requests of {subject} failed")
    for key, value in run.items():
        for pattern, unit, better in _METRICS:
            if value is None or not pattern.fullmatch(key):
                continue
            if (number := to_float(value)) is None:
                builder.add_problem(f"{subject} measured {value} for {key}")
            elif number > 0:  # these tools write null, 0 or -1 for what they did not measure
                builder.add_measurement(f"{subject} {key} {settings}".strip(), number, unit, better)


def read(text: IO[str], builder: ReportBuilder) -> None:
    stream = JsonStream(text, builder)
    while stream.peek():
        run = stream.object_without_arrays()
        if tool := next((tool for tool, keys in LLM_BENCHMARKS if keys <= run.keys()), None):
            builder.report.format = tool.split()[0]
            _add_run(tool, run, builder)
