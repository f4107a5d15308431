"""The tables of report formats: how each is recognised, and which function reads it.

Every job imports this module, so readers are named by strings and imported only when a file needs them.
"""

import re
from collections.abc import Callable
from functools import cached_property
from importlib import import_module

_JUNIT = rb"(?s)(?:\s|<\?.*?\?>|<!--.*?-->)*+<(?:!DOCTYPE\s|testsuites?(?![\w.:-]))"
_SQL = r"(?m)^(CREATE TABLE IF NOT EXISTS|INSERT INTO) (test_backend_ops|llama_bench) \("
_CONSOLE = r"Backend \d+/\d+: \S|  [A-Z][A-Z_0-9]*\(\w+=[^\s()]*\): "


class FileHead:
    """The first bytes of a file, by which its format is recognised."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    @cached_property
    def text(self) -> str:
        return self.data.decode(errors="replace").lstrip()

    @cached_property
    def json_keys(self) -> set[str]:
        """Everything that looks like a JSON key, at any depth."""
        return set(re.findall(r'"(\w+)"\s*:', self.text)) if "{" in self.text else set()

    def is_object_with(self, *keys: str) -> bool:
        """Return whether the file starts with a JSON object, and has all of these keys at some depth."""
        return self.text.startswith("{") and self.json_keys.issuperset(keys)

    @property
    def is_plain_text(self) -> bool:
        return not self.text.startswith(("{", "<"))


class FileFormat:
    """A kind of file. `reader` is called with the open file, as text unless `binary` is set, and a `ReportBuilder`."""

    def __init__(self, matches: Callable[[FileHead], bool], reader: str, binary: bool = False) -> None:
        self.matches = matches
        self.reader = reader
        self.binary = binary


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
    return b"<testsuite" in head.data and bool(re.match(_JUNIT, head.data))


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
    return head.is_object_with("context", "num_cpus", "mhz_per_cpu") or head.is_object_with("benchmarks", "real_time")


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
    "xml": FileFormat(_is_junit, "junit:read", binary=True),
    "pytest-json-report": FileFormat(_is_pytest_report, "json_documents:read_pytest"),
    "pytest-benchmark": FileFormat(_is_pytest_benchmark, "json_documents:read_pytest_benchmark"),
    "google-benchmark": FileFormat(_is_google_benchmark, "json_documents:read_google_benchmark"),
    "json-array": FileFormat(_is_json_array, "tables:read_json_array"),
    "json-lines": FileFormat(_is_json_lines, "tables:read_json_lines"),
    "sql": FileFormat(_is_sql, "tables:read_sql"),
    "csv": FileFormat(_is_csv, "tables:read_csv"),
    "console": FileFormat(_is_backend_ops_console, "llama:read_console"),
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
