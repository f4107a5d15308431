"""Builds small test reports, and reads reports and stored results back."""

import io
import json
from xml.sax.saxutils import quoteattr

from stoker.reports import readers


def junit(passed=(), failed=(), skipped=(), seconds=0.5, message="boom"):
    inner = {**dict.fromkeys(passed, ""), **dict.fromkeys(skipped, "<skipped/>")}
    inner |= dict.fromkeys(failed, f"<failure message={quoteattr(message)}/>")
    cases = (f'<testcase name={quoteattr(name)} time="{seconds}">{body}</testcase>' for name, body in inner.items())
    return f'<testsuite name="suite">{"".join(cases)}</testsuite>'


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(content, name="report", mask=None):
    return readers.read(io.BytesIO(content.encode() if isinstance(content, str) else content), name, mask)


def outcomes(report):
    return list(zip(report.tests, report.outcomes(), strict=True))


def values(report):
    return [(sample.benchmark, sample.value, sample.unit, sample.better) for sample in report.measurements]


def stored(box, *args):
    """Return how often each test passed and failed, by job and test."""
    jobs = box.stoker("tests", "--all", "--json", *args, status=None).json["jobs"]
    return {job["job"]: {test["test"]: (test["passed"], test["failed"]) for test in job["tests"]} for job in jobs}
