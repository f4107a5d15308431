"""The tables of report formats: how each is recognised, and which function reads it.

Every job imports this module, so readers are named by strings and imported only when a file needs them.
"""

import re
from collections.abc import Callable
from functools import cached_property
from importlib import import_module

_JUNIT = r"(?s)(?:\s|<\?.*?\?>|<!--.*?-->)*+<(?:!DOCTYPE\s|testsuites?(?![\w.:-]))"
DOCUMENT_START = r"(?m)^(\{|\[\s*\{|<)"
"""Finds a JSON or XML document after the lines that a program printed first."""
_SQL = r"(?m)^(CREATE TABLE IF NOT EXISTS|INSERT INTO) (test_backend_ops|llama_bench) \("
_CONSOLE = r"Backend \d+/\d+: \S|  [A-Z][A-Z_0-9]*\(\w+=[^\s()]*\): "

LLM_BENCHMARKS = [
    ("sglang serving", {"dataset_name", "request_throughput", "input_throughput"}),
    ("sglang offline", {"successful_requests", "total_latency", "request_throughput"}),
    ("sglang one-batch", {"batch_size", "input_len", "prefill_latency"}),
    ("sglang one-batch-server", {"batch_size", "input_len", "overall_throughput"}),
    ("vllm serve", {"request_throughput", "output_throughput"}),
    ("vllm serve", {"request_throughput", "total_token_throughput"}),
    ("vllm latency", {"avg_latency", "latencies"}),
    ("vllm throughput", {"elapsed_time", "requests_per_second", "tokens_per_second"}),
]
"""The benchmarks of vLLM and SGLang, each with keys that identify its results. The first that matches is used."""


class FileHead:
    """The start of a file, by which its format is recognised."""

    def __init__(self, text: str, name: str) -> None:
        # A log that only shows a report is not one, so other lines may come first only in a file named as a document.
        start = re.search(DOCUMENT_START, text) if name.lower().endswith((".json", ".jsonl", ".xml")) else None
        self.text = text[start.start() :] if start else text

    @cached_property
    def json_keys(self) -> set[str]:
        """Everything that looks like a JSON key, at any depth."""
        return set(re.findall(r'"([$\w]+)"\s*:', self.text)) if "{" in self.text else set()

    def is_object_with(self, *keys: str) -> bool:
        """Return whether the file starts with a JSON object, and has all of these keys at some depth."""
        return self.text.startswith("{") and self.json_keys.issuperset(keys)

    def prints_object_with(self, *keys: str) -> bool:
        """Like `is_object_with`, but other lines may come before the object, whatever the file's name."""
        return self.json_keys.issuperset(keys) and (self.text.startswith("{") or "\n{" in self.text)

    @property
    def is_plain_text(self) -> bool:
        return not self.text.startswith(("{", "<"))


class FileFormat:
    """A kind of file. `reader` is called with the open file, as text, and a `ReportBuilder`.

    Bytes that cannot be decoded reach it as surrogates, for `streams` to refuse, unless `replaces_bad_bytes` is set.
    """

    def __init__(self, matches: Callable[[FileHead], bool], reader: str, replaces_bad_bytes: bool = False) -> None:
        self.matches = matches
        self.reader = reader
        self.replaces_bad_bytes = replaces_bad_bytes


class RowFormat:
    """A kind of table, recognised by any one set of `columns`. `reader` gets the rows and a `ReportBuilder`."""

    def __init__(self, columns: list[set[str]], reader: str) -> None:
        self.columns = columns
        self.reader = reader


def load_reader(reference: str) -> Callable[..., None]:
    """Import a reader, given as `module:function` within this package."""
    module, function = reference.split(":")
    reader: Callable[..., None] = getattr(import_module(f"stoker.reports.formats.{module}"), function)
    return reader


def find_row_format(columns: set[str]) -> str | None:
    """Return the name of the first row format that these columns identify."""
    for name, row_format in ROW_FORMATS.items():
        if any(required <= columns for required in row_format.columns):
            return name
    return None


def parse_csv_header(line: str) -> tuple[str, str] | None:
    """Return the row format and the delimiter, if the line is the header of a report."""
    for delimiter in ",;\t":
        if delimiter in line:
            columns = {cell.strip('" \r\n').lower() for cell in line.split(delimiter)}
            if name := find_row_format(columns):
                return name, delimiter
    return None


def _is_junit(head: FileHead) -> bool:
    return "<testsuite" in head.text and bool(re.match(_JUNIT, head.text))


def _is_pytest_report(head: FileHead) -> bool:
    return (
        head.is_object_with("created", "duration", "exitcode")
        or head.is_object_with("nodeid", "tests")
        or head.is_object_with("nodeid", "collectors")
    )


def _is_pytest_benchmark(head: FileHead) -> bool:
    has_header = head.is_object_with("machine_info", "python_implementation")
    return has_header or head.is_object_with("benchmarks", "stats", "median")


def _is_google_benchmark(head: FileHead) -> bool:
    has_header = head.prints_object_with("context", "num_cpus", "mhz_per_cpu")
    return has_header or head.prints_object_with("benchmarks", "real_time")


def _is_nvbench(head: FileHead) -> bool:
    has_header = head.prints_object_with("meta", "nvbench", "devices")
    return has_header or head.prints_object_with("benchmarks", "states", "summaries")


def _is_llm_benchmark(head: FileHead) -> bool:
    # SGLang's description of its server can fill the whole head, and comes before the results.
    is_sglang = head.is_object_with("dataset_name", "request_rate", "server_info")
    return is_sglang or any(head.is_object_with(*keys) for _, keys in LLM_BENCHMARKS)


def _is_action_history(head: FileHead) -> bool:
    return head.text.startswith("window.BENCHMARK_DATA") or head.is_object_with("entries", "commit", "benches")


def _is_action_results(head: FileHead) -> bool:
    return head.json_keys >= {"name", "unit", "value"} and bool(re.match(r"\[\s*\{", head.text))


def _is_json_array(head: FileHead) -> bool:
    return bool(find_row_format(head.json_keys) and re.match(r"\[\s*\{", head.text))


def _is_json_lines(head: FileHead) -> bool:
    return bool(find_row_format(head.json_keys) and re.search(r'(?m)^\{ *"', head.text))


def _is_sql(head: FileHead) -> bool:
    return head.is_plain_text and bool(re.search(_SQL, head.text))


def _is_csv(head: FileHead) -> bool:
    return head.is_plain_text and any(map(parse_csv_header, head.text.splitlines()[:50]))


def _is_backend_ops_console(head: FileHead) -> bool:
    may_match = "Backend " in head.text or "): " in head.text  # much faster than the pattern
    return head.is_plain_text and may_match and bool(re.search(_CONSOLE, head.text))


FILE_FORMATS = {
    "xml": FileFormat(_is_junit, "junit:read", replaces_bad_bytes=True),
    "pytest-report-log": FileFormat(lambda head: head.is_object_with("$report_type"), "pytest_json:read_report_log"),
    "googletest-json": FileFormat(lambda head: head.is_object_with("testsuites", "failures"), "googletest_json:read"),
    "pytest-json-report": FileFormat(_is_pytest_report, "pytest_json:read_json_report"),
    "pytest-benchmark": FileFormat(_is_pytest_benchmark, "microbenchmarks:read_pytest_benchmark"),
    "google-benchmark": FileFormat(_is_google_benchmark, "microbenchmarks:read_google_benchmark"),
    "nvbench": FileFormat(_is_nvbench, "microbenchmarks:read_nvbench"),
    "action-history": FileFormat(_is_action_history, "action_benchmark:read_history"),
    "json-array": FileFormat(_is_json_array, "tables:read_json_array"),
    "json-lines": FileFormat(_is_json_lines, "tables:read_json_lines"),
    "action-results": FileFormat(_is_action_results, "action_benchmark:read_results"),
    "llm-benchmark": FileFormat(_is_llm_benchmark, "llm_serving:read"),
    "sql": FileFormat(_is_sql, "tables:read_sql"),
    "csv": FileFormat(_is_csv, "tables:read_csv"),
    "console": FileFormat(_is_backend_ops_console, "llama:read_console", replaces_bad_bytes=True),
}
"""The first that matches is used."""

ROW_FORMATS = {
    "hrx": RowFormat(
        [{"case", "op", "passed"}, {"case", "op", "status"}, {"case", "op", "time_us"}], "llama:read_hrx_rows"
    ),
    "llama-bench": RowFormat(
        [{"n_prompt", "n_gen", "avg_ts"}, {"build_commit", "model_filename"}], "llama:read_llama_bench_rows"
    ),
    "test-backend-ops": RowFormat([{"op_name", "op_params", "test_mode"}], "llama:read_backend_ops_rows"),
    "plain": RowFormat([{"benchmark", "value"}, {"name", "value", "better"}, {"test", "outcome"}], "plain:read_rows"),
}
"""The first that matches is used. Its name is stored as the report's format."""
