"""The warning about lost tests, when tests move between the jobs of a run."""

import itertools

import pytest
from support.reports import junit

from stoker.engine.passing_jobs import check_passing_jobs
from stoker.engine.results import CommitFacts, observation, observe
from stoker.protocol.events import Finished
from stoker.results.model import Measurement, ParsedReport
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.store import Store


@pytest.fixture
def run(tmp_path):
    """Return a function that stores a run whose jobs end in turn, and returns the warnings by job.

    A job is given as its name and its tests, one letter each. A capital is a benchmark, and `!` fails the job.
    """
    clock = itertools.count(1)

    def store_run(*legs, **fields):
        record = RunRecord(
            project="p", file="w.yml", workflow="w", event="push", ref="", branch="main", sha="1", actor="", **fields
        )
        store.create_run(record, b"{}")
        jobs = [JobRecord(run=record.id, attempt=1, key=name, path=name.split()[0], name=name) for name, _ in legs]
        for job in jobs:
            store.runs.save_job(job)
        for job, (_, letters) in zip(jobs, legs, strict=True):
            job.started_at = next(clock)
            report = ParsedReport(
                measurements=[Measurement(name, 1, "s", "lower") for name in letters if name.isupper()]
            )
            for name in filter(str.islower, letters):
                report.add(name, "passed")
            store.results.add(observation(store, record, 0, job), [report] if letters.strip("!") else [])
            job.status, job.conclusion = "completed", "failure" if "!" in letters else "success"
            observe(store, record, CommitFacts(0, "main"), job, Finished(job.conclusion), (), None)
            store.runs.save_job(job)
        record.status = "completed"
        check_passing_jobs(store, record, "main", jobs)
        return [note.message.replace(" passed, but it", "") for job in jobs for note in store.runs.annotations(job.id)]

    with Store(tmp_path) as store:
        yield store_run


def test_shards_may_exchange_tests_and_benchmarks_and_change_in_number(run):
    assert run(("t 0", "abX"), ("t 1", "cdY")) == []
    assert run(("t 0", "cbY"), ("t 1", "adX")) == []
    assert run(("t 0", "c"), ("t 1", "dX"), ("t 2", "abY")) == []
    assert run(("t 0", ""), ("t 1", "abcdXY")) == []


def test_a_test_that_leaves_all_shards_is_reported_once(run):
    run(("t 0", "ab"), ("t 1", "cd"), ("t 2", "e"))
    assert run(("t 0", "ce"), ("t 1", "ad")) == ["'t 0' lost 1 test that it used to run: b"]
    assert run(("t 0", "ad"), ("t 1", "ce")) == []


def test_a_test_that_every_leg_ran_has_not_moved_when_one_loses_it(run):
    run(("t cuda", "ab"), ("t rocm", "ab"), ("t broken", "!"), ("other", "b"))
    lost = run(("t cuda", "a"), ("t rocm", "ab!"), ("t broken", "!"), ("other", "b"))
    assert lost == ["'t cuda' lost 1 test that it used to run: b"]


def test_a_shard_that_fails_or_is_left_out_may_have_had_the_test(run):
    run(("t 0", "ab"), ("t 1", "cd"))
    assert run(("t 0", "a"), ("t 1", "c!")) == []
    assert run(("t 0", "d"), selection="only shard 0") == []


def test_a_move_during_a_failure_is_no_loss_afterwards(run):
    run(("t 0", "ab"), ("t 1", "c"))
    run(("t 0", "a!"), ("t 1", "bc"))
    assert run(("t 0", "a"), ("t 1", "bc")) == []


@pytest.mark.parametrize("names", [("first", "second"), ("t", "t")])
def test_shards_may_be_separate_jobs_or_share_a_name(run, names):
    for tests in (("ab", "cd"), ("ac", "bd"), ("bd", "ac")):
        assert run(*zip(names, tests, strict=True)) == []


def test_a_run_warns_at_its_end_of_a_test_that_no_shard_took_over(box):
    box.steps(
        "- run: cp TOP/${{ matrix.shard }}.xml report.xml".replace("TOP", str(box.top)),
        job="strategy: {max-parallel: 1, matrix: {shard: [0, 1]}}",
    )
    for shards in (("abc", "d"), ("ad", "b")):
        for index, tests in enumerate(shards):
            box.write(f"{index}.xml", junit(tests), box.top)
        printed = box.stoker("run").text
    assert printed.count("passed, but") == 1
    assert "'a (0)' passed, but it lost 1 test that it used to run: c\n" in printed


def test_the_shards_of_another_ci_may_exchange_tests(box):
    def warnings(run, *shards):
        for index, tests in enumerate(shards):
            report = box.write("report.xml", junit(tests, seconds=run))
            args = ["--job", "test", "--run", str(run), "--id", f"{run}-{index}", "--conclusion", "success"]
            yield from box.stoker("ingest", str(report), "--json", *args).json["warnings"]

    assert [*warnings(1, "a", "b", "c"), *warnings(2, "a", "b", "c")] == []
