"""The report files of ../shared/cases, given to `stoker ingest` and left by a job."""

import json
import tomllib

from click.testing import CliRunner
from support.reports import stored
from support.shared import SHARED, needs_shared

from stoker.cli.results.ingest import ingest
from stoker.store.store import Store

pytestmark = needs_shared

CASES = SHARED / "cases/reports"
COUNTS = ("passed", "failed", "skipped", "samples")


def expectations():
    written = tomllib.loads((CASES / "expected.toml").read_text())
    return {name: dict.fromkeys(COUNTS, 0) | {"warns": False} | counts for name, counts in written.items()}


def test_ingest_gives_the_expected_counts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "store"))
    found = {}
    for name in expectations():
        result = CliRunner().invoke(ingest, [str(CASES / name), "--json"], catch_exceptions=False)
        answer = json.loads(result.stdout)
        (report,) = answer["reports"]
        found[name] = {key: report[key] for key in COUNTS} | {"warns": any(name in one for one in answer["warnings"])}
    assert found == expectations()


def test_a_job_that_leaves_the_files_gets_the_same_counts_and_verdicts(box):
    box.steps(f"- run: cp -r --no-preserve=mode {CASES}/. .")
    text = box.stoker("run").text
    expected, tests = expectations(), stored(box)["a"]
    assert {name for name in expected if f"The report {name} has a problem" in text} == {
        name for name, counts in expected.items() if counts["warns"]
    }
    assert tests.pop("test_k.py::test_allreduce [gloo]") == (1, 0)
    assert tests.pop("test_k.py::test_allreduce [nccl]") == (0, 1)
    with Store(box.store) as store:
        jobs = store.observations.latest(*store.observations.projects())
        samples = sum(len(series.samples) for series in store.results.series(jobs))
    assert [*map(sum, zip(*tests.values(), strict=True)), samples] == [
        sum(counts[key] for counts in expected.values()) for key in ("passed", "failed", "samples")
    ]
    assert [entry["test"] for entry in box.stoker("blame", "--json", status=None).json["flaky_tests"]] == [
        "test_k.py::test_topk"
    ]
