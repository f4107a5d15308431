"""Tells reports from other files by how they begin. Every job loads this, so it imports no reader."""

import re

HEAD = 16 * 1024
"""How many bytes decide."""

FOREIGN_FOLDERS = frozenset(".git .hg __pycache__ node_modules site-packages dist-packages".split())
"""What lies in these came with someone else's package."""

_NEVER = frozenset(
    """a bc bin bz2 c cc cl cmake comp cpp css cu cubin cuh cxx d deb dll dylib exe f f90 fatbin gcda gcno gguf gif
    go gz h h5 hh hip hpp hsaco htm html hxx inc inl ipynb jar java jpeg jpg js ll make md metal mlir ninja npy
    npz o obj onnx parquet pdf png proto pt pth ptx py pyc pyi pyx rpm rs rst s safetensors sh so spv svg tar td
    tgz toml ts tsx whl xz yaml yml zip zst""".split()
)
_NAMED_AS_REPORT = r"(?i)(junit|test[-_.]?(report|result))[^/]*\.(xml|jsonl?)$"
_JUNIT = rb"(?s)(?:\s|<\?.*?\?>|<!--.*?-->)*+<(?:!DOCTYPE\s|testsuites?(?![\w.:-]))"
_ROW_KINDS = {
    "hrx": ({"case", "op", "passed"}, {"case", "op", "status"}, {"case", "op", "time_us"}),
    "llama-bench": ({"n_prompt", "n_gen", "avg_ts"}, {"build_commit", "model_filename"}),
    "test-backend-ops": ({"op_name", "op_params", "test_mode"},),
    "plain": ({"benchmark", "value"}, {"name", "value", "better"}, {"test", "outcome"}),
}


def may_be_report(name: str) -> bool:
    """Source code, objects, images and archives are not worth opening."""
    _, dot, suffix = name.rpartition(".")
    return not dot or suffix.lower() not in _NEVER


def row_format(columns: set[str]) -> str | None:
    return next((name for name, kinds in _ROW_KINDS.items() if any(kind <= columns for kind in kinds)), None)


def csv_header(line: str) -> tuple[str, str] | None:
    """The format and the delimiter, if the line heads a table that is a report."""
    for delimiter in ",;\t":
        if delimiter in line and (
            found := row_format({cell.strip('" \r\n').lower() for cell in line.split(delimiter)})
        ):
            return found, delimiter
    return None


def _json_layout(text: str) -> str | None:
    keys = set(re.findall(r'"(\w+)"\s*:', text))
    if text.startswith("{"):
        if {"created", "duration", "exitcode"} <= keys or ("nodeid" in keys and keys & {"tests", "collectors"}):
            return "pytest-json-report"
        if {"machine_info", "python_implementation"} <= keys or {"benchmarks", "stats", "median"} <= keys:
            return "pytest-benchmark"
        if {"context", "num_cpus", "mhz_per_cpu"} <= keys or {"benchmarks", "real_time"} <= keys:
            return "google-benchmark"
    if not row_format(keys):
        return None
    if re.match(r"\[\s*\{", text):
        return "json-array"
    return "json-lines" if re.search(r'(?m)^\{ *"', text) else None


def layout(head: bytes, name: str) -> str | None:
    """How a file that begins so is to be read, if it looks like a report."""
    head = head.removeprefix(b"\xef\xbb\xbf")
    if not head.strip():
        return "empty" if re.search(_NAMED_AS_REPORT, name) else None
    if b"\0" in head[:512]:
        return None
    if b"<testsuite" in head and re.match(_JUNIT, head):
        return "xml"
    text = head.decode(errors="replace").lstrip()
    if "{" in text and (found := _json_layout(text)):
        return found
    if text.startswith(("{", "<")):
        return None
    if re.search(r"(?m)^(CREATE TABLE IF NOT EXISTS|INSERT INTO) (test_backend_ops|llama_bench) \(", text):
        return "sql"
    if any(map(csv_header, text.splitlines()[:50])):
        return "csv"
    console = r"Backend \d+/\d+: \S|  [A-Z][A-Z_0-9]*\(\w+=[^\s()]*\): "
    return "console" if ("Backend " in text or "): " in text) and re.search(console, text) else None
