"""How `bench` gathers steps into incidents, and whether it blames the commit or the environment."""

import gzip
import io
import json
import math
import random
import shlex
import subprocess

import pytest
from msgspec.structs import replace
from support.fleets import json_lines, read_series, run_bench, simulate_benchmark
from support.recorder import Recorder
from support.shared import SHARED, needs_shared

from stoker.config.health import VerdictsConfig
from stoker.git.clone import clone_folder
from stoker.git.ranges import RangeReader
from stoker.reports.history_file import read_benchmarks
from stoker.results.environment import Environment, Inventory
from stoker.results.model import JobObservation
from stoker.results.selection import follow_branch
from stoker.server.web.views.benchmark_findings import benchmark_findings
from stoker.server.web.views.links import ResultLinks
from stoker.store.results.benchmark_history import analyse_benchmarks
from stoker.store.store import Store
from stoker.verdicts.benchmarks.analysis import find_changes
from stoker.verdicts.benchmarks.causes import Evidence
from stoker.verdicts.benchmarks.diffs import Diffs
from stoker.verdicts.benchmarks.incidents import command_to_show
from stoker.verdicts.benchmarks.series import build_series

CODE = {"src/kernel.cu": ""}


def make_commits(folder, changes):
    """Make a commit for each mapping from paths to texts, and return their ids. Each named file really changes."""
    script = ""
    for number, files in enumerate(changes):
        script += f"commit refs/heads/history\ncommitter t <t@example.com> {1_700_000_000 + number} +0000\ndata 0\n"
        script += "".join(f"M 644 inline {path}\ndata <<END\n{text} {number}\nEND\n" for path, text in files.items())
    subprocess.run(["git", "init", "-q", folder], check=True)
    subprocess.run(["git", "-C", folder, "fast-import", "--quiet"], input=script, text=True, check=True)
    return subprocess.check_output(["git", "-C", folder, "rev-list", "--reverse", "history"], text=True).split()


def measure(commits, factor, benchmarks=8, run_noise=0.0, **more):
    """Return the rows of one job for each commit. `factor(commit, benchmark)` takes their numbers."""
    rng, rows = random.Random(1), []
    for at, commit in enumerate(commits):
        shared = rng.gauss(0, run_noise)
        for number in range(benchmarks):
            value = 10 * factor(at, number) * math.exp(rng.gauss(shared, 0.005))
            rows.append({"commit": commit, "benchmark": f"op{number}", "value": value, "unit": "ms", **more})
    return rows


def names(count):
    return [f"c{number}" for number in range(count)]


def causes(report):
    return [(incident.commit, incident.cause, len(incident.benchmarks)) for incident in report.incidents]


@pytest.mark.parametrize(
    ("files", "settings", "is_inert"),
    [
        ({}, {}, True),
        ({"README.md": "", "docs/performance.py": "", "benchmarks/README.md": "", ".gitignore": ""}, {}, True),
        ({".github/workflows/docs.yml": "", ".github/dependabot.yml": ""}, {}, True),
        ({"tests/test_io.py": "", "tests/helpers.py": "", "examples/demo.py": ""}, {}, True),
        ({"README.md": "", "src/docs/render.py": ""}, {}, False),
        ({"uv.lock": ""}, {}, False),
        ({"tests/Dockerfile": ""}, {}, False),
        ({".github/workflows/gpu.yml": ""}, {}, False),
        ({".github/workflows/release.yml": ""}, {}, False),  # it runs the benchmarks
        ({"tests/perf/run.py": ""}, {}, False),
        ({"tests/test_ops.py": "def test_add(benchmark):"}, {}, False),
        ({"pkg/ops_test.go": "time(gemm)"}, {}, False),
        ({"examples/gemm.py": ""}, {}, False),
        ({"test/helpers.py": ""}, {}, False),  # its folder holds a benchmark
        ({"website/index.js": ""}, {"inert_paths": ["website"]}, True),
        ({"docs/page.md": ""}, {"inert_paths": ["docs/*"], "relevant_paths": ["*.md"]}, False),
    ],
)
def test_which_files_can_explain_a_change(tmp_path, files, settings, is_inert):
    commits = tuple(make_commits(tmp_path, [CODE | {"test/speed.py": ""}, files]))
    diffs = Diffs(RangeReader(tmp_path), **settings)
    diffs.read([commits])
    assert bool(diffs.why_inert(commits, ".github/workflows/release.yml", ["gemm[4096]"])) == is_inert


def test_ranges_that_cannot_be_read_are_left_out(tmp_path):
    a, b, c = make_commits(tmp_path / "repo", [CODE, {":odd name": ""}, {"f" * 40: ""}])
    ranges = [(a, c[:8]), (b, b), (a, b), (a, "0" * 40), ("--all", "HEAD\nx")]
    assert RangeReader(tmp_path / "repo").changed_paths(ranges) == {
        (a, c[:8]): [":odd name", "f" * 40],
        (b, b): [],
        (a, b): [":odd name"],
    }
    assert RangeReader(tmp_path / "missing").changed_paths(ranges) == {}


def test_the_command_reads_the_diff_of_the_whole_range(box):
    changes = [CODE] * 40
    changes[10] = changes[21] = {"docs/guide.md": ""}
    commits = make_commits(box.repo, changes)
    rows = measure(commits, lambda at, number: (1.1 if at >= 10 else 1) * (1.2 if at >= 20 else 1), branch="main")
    rows = [row for row in rows if row["commit"] != commits[20]]
    busier = measure(names(60), lambda at, number: 1, branch="topic")
    path = box.write("rows.jsonl", json_lines(rows + busier))

    box.git("remote", "add", "origin", "https://example.invalid/acme/kernels")
    box.git("symbolic-ref", "HEAD", "refs/heads/topic")  # as CI checks out a pull request
    box.git("update-ref", "-d", "refs/heads/main")
    done = box.stoker("bench", "--from", path, "--json", status=1)
    assert "following the branch main; left out 60 jobs" in done.err
    keys = "previous", "commit", "cause", "status", "whole_run"
    assert [[incident[key] for key in keys] for incident in done.json["incidents"]] == [
        [commits[19], commits[21], "commit", "suspected", True],
        [commits[9], commits[10], "environment", "suspected", True],
    ]
    assert [change["commit"] for change in done.json["regressions"]] == [commits[21]] * 8

    box.write("stoker.toml", '[verdicts]\ninert_paths = ["src/*.cu"]\n')
    text = box.stoker("bench", "--from", path, "--benchmark", "op1").out
    assert f"Suspected environment change at {commits[21][:10]}, after {commits[19][:10]}: op1 changed by +" in text
    assert "op2" not in text
    assert "No regression was found" in text


def test_a_served_project_is_judged_by_the_services_clone(box):
    commits = make_commits(box.top / "origin", [{"tests/test_io.py": ""} if at == 6 else CODE for at in range(12)])
    box.git("clone", "-q", "--bare", box.top / "origin", clone_folder(box.store, "acme/kernels") / ".git")
    with Store(box.store) as store:
        recorder = Recorder(store)
        for at, commit in enumerate(commits):
            recorder.add(commit, measured=[10 if at < 6 else 12], branch="main")
        report = analyse_benchmarks(store, "acme/kernels", store.observations.latest("acme/kernels"), VerdictsConfig())
    assert causes(report) == [(commits[6], "environment", 1)]
    printed = box.stoker("bench", "--project", "acme/kernels", "--json").json
    assert [incident["sentence"] for incident in printed["incidents"]] == [report.incidents[0].sentence]


def test_a_slowdown_that_ends_without_a_change_to_the_code_is_the_environments(tmp_path):
    commits = make_commits(tmp_path, [{"README.md": ""} if at == 20 else CODE for at in range(50)])
    rows = measure(commits, lambda at, number: 1.2 if 10 <= at < 20 or 30 <= at < 40 else 1, benchmarks=1)
    report = find_changes(read_series(rows), 0.02, Evidence(Diffs(RangeReader(tmp_path))))
    assert causes(report) == [(commits[30], "commit", 1), *((commits[at], "environment", 1) for at in (20, 10))]
    assert [change.commit for change in report.improvements] == [report.regressions[0].undone_by] == [commits[40]]


@pytest.mark.parametrize(
    ("slow", "benchmarks", "cause"),
    [(range(30, 80), 20, "commit"), ({*range(30, 40), *range(55, 65)}, 20, "environment"),
     ({*range(30, 40), *range(55, 65)}, 3, "commit")],
)  # fmt: skip
def test_a_shift_of_the_whole_run_stays_with_the_commit_unless_the_run_flips(slow, benchmarks, cause):
    report = run_bench(measure(names(80), lambda at, number: 1.15 if at in slow else 1, benchmarks, run_noise=0.01))
    assert causes(report)[-1] == ("c30", cause, benchmarks)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (lambda at: str(at >= 20), [("c20", "commit", 1), ("c20", "environment", 7)]),
        (lambda at: str(at), [("c20", "commit", 8)]),  # an image that is built for each commit proves nothing
    ],
)
def test_a_new_image_explains_a_shift_of_the_whole_run(image, expected):
    def environment_of(job):
        return Environment((Inventory("image", {"torch:latest": image(int(job.commit[1:]))}),))

    rows = measure(names(40), lambda at, number: 1 if at < 20 else 1.1 if number else 2)
    report = find_changes(read_series(rows), 0.02, Evidence(environment_of=environment_of))
    assert sorted(causes(report)) == expected
    assert all("the image torch:latest moved" in incident.sentence for incident in report.incidents)


def test_a_new_driver_is_an_environment_change():
    rows = measure(names(40), lambda at, number: 1.1 if at >= 20 and number < 2 else 1)
    report = run_bench([row | {"driver": "570" if int(row["commit"][1:]) < 20 else "580"} for row in rows])
    assert causes(report) == [("c20", "environment", 2)]
    assert report.incidents[0].reason == "the driver went from 570 to 580"
    assert report.incidents[0].benchmarks[0].change == pytest.approx(0.1, abs=0.01)


def test_an_incident_leads_to_its_jobs_and_to_the_experiment():
    rows = measure(names(8), lambda at, number: 1.1 if at >= 4 else 1, benchmarks=1, benchmark="a b; c")
    jobs, samples = read_benchmarks(io.BytesIO(json_lines(rows)), "rows")
    series = list(build_series([replace(job, workflow="gpu.yml", job_key="bench") for job in jobs], samples))
    (incident,) = find_changes(series, 0.02, Evidence()).incidents
    assert (incident.observations_before, incident.observations_after) == ([jobs[3].id], [jobs[4].id])
    flags = ["--good", "c3", "--bad", "c4", "--job", "bench", "--benchmark", "a b; c"]
    assert shlex.split(incident.command) == ["stoker", "bisect", "gpu.yml", *flags]

    reviewed = Evidence(review=lambda found: replace(found, cause="environment", status="confirmed"))
    report = find_changes(series, 0.02, reviewed)
    assert report.regressions == []
    assert report.incidents[0].sentence.startswith("Confirmed environment change at c4")


@pytest.mark.parametrize(
    ("starts", "inert", "cause"),
    [((10, 30), (), "commit"), ((10, 30), (35,), "environment"), ((10, 30, 45), (), "environment")],
)
def test_two_regressions_with_their_fixes_are_not_a_run_that_flips(tmp_path, starts, inert, cause):
    commits = make_commits(tmp_path, [{"README.md": ""} if at in inert else CODE for at in range(60)])
    rows = measure(commits, lambda at, number: 1.2 if any(0 <= at - start < 5 for start in starts) else 1)
    first = find_changes(read_series(rows), 0.02, Evidence(Diffs(RangeReader(tmp_path)))).incidents[-1]
    assert (first.commit, first.cause) == (commits[10], cause)
    assert ("the diff could explain it too" in first.reason) == (cause == "environment")
    assert f"--good {commits[9][:10]} --bad {commits[10][:10]}" in command_to_show(first, ())


def test_what_is_too_new_is_one_finding_until_a_bisection_settles_it():
    series = read_series(measure(names(20), lambda at, number: 2 if at >= 18 else 1))
    report = find_changes(series, 0.02, Evidence())
    assert [(found.good, found.bad, len(found.benchmarks)) for found in report.too_new] == [("c17", "c18", 8)]
    assert (len(report.unconfirmed), report.incidents, report.notes) == (8, [], [])
    series = read_series(measure(names(20), lambda at, number: 2 if at >= 18 else 1))
    settled = find_changes(series, 0.02, Evidence(review=lambda found: replace(found, status="confirmed")))
    assert (causes(settled), settled.too_new, settled.unconfirmed) == ([("c18", "commit", 8)], [], [])


@pytest.mark.parametrize(
    ("factors", "too_new"),
    [
        ([1], []),
        ([1, 2], ["c1"]),
        ([1, 1, 2, 2], ["c2"]),
        ([1, 1.3, 1, 2], ["c3"]),
        ([1, 2, 1, 2], []),
        ([2, 2, 1], []),
    ],
)
def test_a_short_history_says_that_it_is_short(factors, too_new):
    report = run_bench(measure(names(len(factors)), lambda at, number: factors[at], benchmarks=1))
    assert [found.commit for found in report.too_new] == [change.commit for change in report.unconfirmed] == too_new
    assert "too few runs to tell whether op0 changed" in report.notes[0]


def test_the_text_and_the_page_of_a_short_history(box):
    rows = measure(names(4), lambda at, number: 2 if at >= 2 else 1)
    text = box.stoker("bench", "--from", box.write("rows.jsonl", json_lines(rows))).out
    assert text.count("Possible regression at c2, after c1: 8 benchmarks") == text.count("To confirm it:") == 1
    assert "stoker bench compare" in text and "No regression was found" not in text
    (finding,) = benchmark_findings(run_bench(rows), ResultLinks("p"), set())["too new to tell"]
    assert finding.part_count == 8 and finding.command.startswith("stoker bisect FILE --good c1 --bad c2")


def test_noise_that_a_run_shares_hides_no_step():
    rows = measure(names(100), lambda at, number: 1.05 if at >= 60 and number < 2 else 1, 12, run_noise=0.08)
    assert causes(run_bench(rows)) == [("c60", "commit", 2)]


def test_a_series_that_flips_shows_only_its_real_step():
    for seed in range(3):
        assert run_bench(simulate_benchmark(seed, flips=0.4)).incidents == []
        (found,) = run_bench(simulate_benchmark(seed, [(60, 1.3)], flips=0.4)).incidents
        assert int(found.commit[1:]) == pytest.approx(60, abs=1)


@pytest.mark.parametrize(
    ("branches", "default", "followed"),
    [("dev topic topic main", "dev", "dev"), ("master topic topic", "", "master"), ("a b b", "main", "b")],
)
def test_one_branch_is_followed(branches, default, followed):
    jobs = [
        JobObservation(project="", source="", time=0, commit=str(number), branch=branch)
        for number, branch in enumerate([*branches.split(), ""])
    ]
    branch, kept = follow_branch(jobs, default)
    assert (branch, {job.branch for job in kept}) == (followed, {followed, ""})


@needs_shared
def test_a_real_history_names_few_commits_and_hides_no_slowdown(tmp_path):
    runs = json.loads(gzip.decompress((SHARED / "data/benchmarks/cuda-jl.json.gz").read_bytes()))
    paths = [run["changed"] or list(CODE) for run in runs]
    commits = make_commits(tmp_path, [dict.fromkeys(changed, "") for changed in paths])
    harmless = ("docs/", "test/", "examples/", ".github/")
    inert = {at for at, some in enumerate(paths) if all(p.startswith(harmless) or p.endswith(".md") for p in some)}

    def regressions(values, diffs):
        rows = [
            {"commit": commit, "benchmark": name, "value": value, "unit": "ns"}
            for commit, run in zip(commits, values, strict=True)
            for name, value in run.items()
        ]
        found = find_changes(read_series(rows), 0.02, Evidence(diffs)).regressions
        return {(commits.index(change.commit), change.benchmark) for change in found}

    rng, diffs, values = random.Random(1), Diffs(RangeReader(tmp_path)), [run["ns"] for run in runs]
    named = {at for at, _ in regressions(values, diffs)}
    assert 10 <= len(named) <= 36
    assert len(named & inert) <= 2
    assert len({at for at, _ in regressions(rng.sample(values, len(values)), None)}) <= 2

    lasting = sorted(set(values[20]) & set(values[-1]))
    slowed = rng.sample(lasting, len(lasting))
    culprits = rng.sample([at for at in range(20, len(runs) - 20, 4) if at not in inert], len(slowed) // 3)
    starts = {name: at for number, at in enumerate(culprits) for name in slowed[3 * number : 3 * number + 3]}
    planted = [
        {name: value * (1.2 if at >= starts.get(name, math.inf) else 1) for name, value in run.items()}
        for at, run in enumerate(values)
    ]
    found = {starts[name] for at, name in regressions(planted, diffs) if abs(at - starts.get(name, math.inf)) <= 1}
    assert len(found) >= 0.95 * len(culprits) >= 12
