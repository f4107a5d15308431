"""`stoker blame` and `stoker bench`, on files and on the store."""

import csv
import io
import json
import subprocess
import sys

import pytest
from support.fleets import BACKGROUND, bad, job, json_lines, simulate_benchmark, simulate_fleet
from support.recorder import Recorder

from stoker.errors import StokerError
from stoker.reports.history_file import read_benchmarks, read_tests
from stoker.store.store import Store
from stoker.verdicts.failures.blame import blame
from stoker.verdicts.failures.sweeps import SweepCount, judge_sweep

ROW = b'{"commit": "c1", "machine": "m0", "test": "a", "outcome": "passed"}\n'


@pytest.fixture
def recorder(box):
    with Store(box.store) as store:
        yield Recorder(store)


def test_blame_from_a_file(box):
    path = box.write("rows.jsonl", json_lines(simulate_fleet(1, [*BACKGROUND, bad("m1", 0.5)])))
    report = box.stoker("blame", "--from", path, "--json", status=1).json
    assert [finding["machine"] for finding in report["bad_machines"]] == ["m1"]
    assert [finding["test"] for finding in report["flaky_tests"]] == ["a"]
    assert [(finding["test"], finding["commit"]) for finding in report["broken"]] == [("b", "c30"), ("d", "c90")]
    with path.open("rb") as file:
        text = box.stoker("blame", "--from", "-", stdin=file, status=1).out
    assert all(
        finding["sentence"] in text for key in ("bad_machines", "flaky_tests", "broken") for finding in report[key]
    )
    assert not box.store.exists()


def test_names_cannot_reach_the_terminal(box):
    name = "\x1b[2Jrm\nBad machines"
    path = box.write("rows.jsonl", json_lines(job(1, 1, "m0", [name], [name]) + job(2, 1, "m0", [], [name])))
    text = box.stoker("blame", "--from", path, status=1).out
    assert "  rm Bad machines is flaky" in text
    assert "\x1b" not in text


def test_an_empty_store_is_no_error(box):
    assert box.stoker("blame", "--json").json["bad_machines"] == []
    assert "no benchmark results" in box.stoker("bench").out
    assert "no benchmark results for 'a'" in box.stoker("bench", "compare", "a", "b", status=2).err
    assert "cannot read" in box.stoker("blame", "--from", "absent.jsonl", status=2).err
    assert "not a number" in box.stoker("bench", "--min-change", "nan", status=2).err


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n").rstrip(),
        lambda data: data.replace(b'"passed"', b'"SUCCESS"').replace(b'"failed"', b'" Error"'),
        lambda data: b"".join(reversed(data.splitlines(keepends=True))),
        lambda data: data + json_lines(simulate_benchmark(1)) + data,
        lambda data: data.replace(b'{"job"', b'{"extra": {"a": [1]}, "branch": null, "job"'),
    ],
)
def test_a_file_saved_another_way_gives_the_same_report(change):
    data = json_lines(simulate_fleet(1, [*BACKGROUND, bad("m1", 0.5)], commits=60))
    clean, changed = (blame(read_tests(io.BytesIO(content), "rows")) for content in (data, change(data)))
    assert clean == changed
    assert clean.bad_machines


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ROW + ROW[:30], "rows:2: the object does not end"),
        (ROW + b"\n" + ROW.replace(b"passed", b"pased"), "rows:3: unknown outcome 'pased'; did you mean 'passed'?"),
        (ROW.replace(b'"commit": "c1",', b""), "rows:1: the row has no 'commit'"),
        (ROW.replace(b"outcome", b"status"), "rows:1: the row has no 'outcome'"),
        (ROW.replace(b"machine", b"Machine"), "rows:1: unknown key 'Machine'"),
        (ROW.replace(b'"m0"', b"[]"), "rows:1: 'machine' must be"),
        (ROW.replace(b"{", b'{"time": "01/02/2026", '), "rows:1: '01/02/2026' is not a time"),
        (ROW.replace(b'"', b"'"), "rows:1: invalid JSON"),
        (b"[" + ROW.strip() + b"]", "rows:1: this is a JSON array"),
        (b"commit,test,outcome\n", "rows:1: this is not a JSON object"),
        (ROW.decode().encode("utf-16"), "rows:1: the file is not UTF-8"),
        (ROW + b"{" + b" " * 2**21, "rows:2: the line is longer"),
        (json_lines(simulate_benchmark(1)), "give it to 'stoker bench --from'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named(data, message):
    with pytest.raises(StokerError) as error:
        read_tests(io.BytesIO(data), "rows")
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("more", "message"),
    [({"value": "1,5"}, "'value' must be a number"), ({"value": None}, "no 'value'"), ({"unit": "score"}, "'better'")],
)
def test_a_bad_benchmark_row_is_named(more, message):
    first, second = simulate_benchmark(1, commits=2)
    with pytest.raises(StokerError, match=f"rows:2: .*{message}"):
        read_benchmarks(io.BytesIO(json_lines([first, second | more])), "rows")


def test_bench_draws_and_exports(box):
    rows = simulate_benchmark(1, [(60, 1.2)], outliers=0) + [
        row | {"benchmark": "=flat[1]"} for row in simulate_benchmark(2)
    ]
    path = box.write("rows.jsonl", json_lines(rows))
    report = box.stoker("bench", "--from", path, "--json", status=1).json
    assert [(finding["benchmark"], finding["commit"]) for finding in report["regressions"]] == [("gemm", "c60")]
    assert [point["value"] for point in report["series"][1]["points"]] == [row["value"] for row in rows[:120]]

    box.env["COLUMNS"] = "60"
    picture = box.stoker("bench", "--from", path, "--benchmark", "gem*", status=1).out.splitlines()[1:12]
    step = picture[-1].index("▲")
    assert max(map(len, picture)) <= 60
    assert "•" not in "".join(row[:step] for row in picture[:5]) + "".join(row[step + 1 :] for row in picture[5:])

    table = box.stoker("bench", "--from", path, "--benchmark", "=flat[1]", "--csv").out
    exported = [(row["benchmark"], float(row["value"])) for row in csv.DictReader(io.StringIO(table))]
    assert exported == [("'=flat[1]", row["value"]) for row in rows[120:]]

    box.write("stoker.toml", "[verdicts]\nmin_change = 30\n")
    box.write("rows.jsonl", json_lines([row | {"benchmark": name} for name in "abcd" for row in rows[:120]]))
    assert box.stoker("bench", "--from", path).out.count("▇") > 4


def test_compare_gates_a_change_by_gits_names(box, recorder):
    for value in (10, 10.1, 9.9, 10, 10.05, 9.95, 10):
        recorder.add(box.commit(), measured=[value], branch="main")
    box.git("switch", "-q", "-c", "slow")
    recorder.add(box.commit(), measured=[12, 12.1], branch="slow")
    project = ("--project", "acme/kernels")
    report = box.stoker("bench", *project, "compare", "main", "HEAD", "--json", status=1).json
    assert [(finding["benchmark"], finding["before"], finding["after"]) for finding in report["regressions"]] == [
        ("gemm", 10, 12.05)
    ]
    assert "0 regressions, 1 unchanged" in box.stoker("bench", "compare", "main~3", report["a"][:8], *project).out
    history = box.stoker("bench", *project, "--json")
    assert len(history.json["series"][0]["points"]) == 7
    assert "left out 1 job on other branches" in history.err


def test_a_strict_gate_fails_for_a_benchmark_that_is_gone(box):
    rows = simulate_benchmark(1, outliers=0, commits=20)
    path = box.write("rows.jsonl", json_lines(rows + [row | {"benchmark": "conv"} for row in rows[:-1]]))
    command = ("bench", "compare", "c18", "c19", "--from", path, "--csv")
    assert box.stoker(*command).out.splitlines()[1].endswith(",missing,")
    box.stoker(*command, "--strict", status=1)


def gpus(*failures):
    return [SweepCount("box", (f"g{n}",), "mi300", 30, count) for n, count in enumerate(failures)]


def test_a_stored_sweep_gives_its_own_verdict_until_a_later_one_clears_it(box, recorder):
    for n in range(80):
        recorder.add(n, "box", boards=(f"g{n % 8}",))
    counts = gpus(0, 0, 0, 9, 0, 0, 0, 0)
    recorder.sweep("first", counts)
    report = box.stoker("blame", "--project", "acme/kernels", "--json", status=1).json
    assert [finding["sentence"] for finding in report["bad_boards"]] == [judge_sweep(counts).sentence]
    assert report["bad_machines"] == report["flaky_tests"] == report["broken"] == []
    recorder.sweep("second", gpus(*[0] * 8), "later")
    report = recorder.blame()
    assert (report.bad_boards, [finding.boards for finding in report.recovered]) == ([], [("g3",)])


def test_a_sweep_that_fails_everywhere_shows_a_flaky_job(recorder):
    recorder.sweep("only", gpus(9, 11, 10))
    assert [(finding.test, finding.failures, finding.tries) for finding in recorder.blame().flaky_tests] == [
        ("unit", 30, 90)
    ]


def test_the_likely_cause_of_a_failed_job(recorder):
    for n in range(60):
        recorder.add(n, f"m{n % 3}", "a" if n % 20 == 10 else "", "abc", boards=("g0",))
    assert recorder.cause(recorder.add(60, "m1", "a", "abc")).kind == "flaky"
    first = recorder.cause(recorder.add(61, "m0", "ab", "abc"))
    assert (first.kind, first.machine) == ("commit", "")
    assert "a rerun would confirm" in first.sentence
    assert "b broke on mi300 at 61" in recorder.cause(recorder.add(61, "m1", "b", "abc")).sentence
    for n in range(62, 100):
        last = recorder.add(n, f"m{n % 3}", "c" if n % 3 == 0 else "", "abc", boards=("g0",))
    cause = recorder.cause(last)
    assert (cause.kind, cause.machine, cause.boards) == ("machine", "m0", ("g0",))


def test_a_bad_gpu_is_the_cause_and_not_its_machine(recorder):
    for n in range(44):
        last = recorder.add(n, failed="x" if n % 4 == 3 else "", tests="", boards=(f"g{n % 4}",))
    cause = recorder.cause(last)
    assert (cause.kind, cause.machine, cause.boards) == ("board", "m0", ("g3",))


def test_a_first_failure_does_not_import_numpy(box, recorder):
    number = recorder.add("c1", failed="a")
    script = f"""if True:
        import json, pathlib, sys
        from stoker.store.store import Store
        from stoker.store.results.causes import likely_causes
        cause = likely_causes(Store(pathlib.Path(sys.argv[1])), "acme/kernels", [{number}])[{number}]
        print(json.dumps([cause.sentence, "numpy" in sys.modules]))
    """
    sentence, loaded = json.loads(subprocess.check_output([sys.executable, "-c", script, box.store]))
    assert sentence.endswith("stoker sweep ci.yml --job unit --repeat 30")
    assert not loaded
