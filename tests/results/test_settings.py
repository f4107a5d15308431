"""One test under two settings in a job is two series, and shards, rounds and retries are not."""

from itertools import count

import pytest
from support.reports import junit, read

from stoker.results.model import JobObservation
from stoker.results.settings import separate_settings
from stoker.store.store import Store


def names(files):
    return [report.tests for report in separate_settings([read(content, path) for path, content in files.items()])]


@pytest.mark.parametrize(
    ("first", "second", "settings"),
    [
        ("out/gloo.xml", "out/nccl.xml", ("gloo", "nccl")),
        ("fp16/junit.xml", "bf16/junit.xml", ("fp16", "bf16")),
        ("junit.xml", "junit-eager.xml", ("", "eager")),
        ("gloo-20260131T120000Z-4711.xml", "nccl-20260131T120107Z-4790.xml", ("gloo", "nccl")),
        ("cuda-11.8.xml", "cuda-12.4.xml", ("11.8", "12.4")),
        ("ops_tp_2.xml", "ops_tp_4.xml", ("tp2", "tp4")),
        ("torch-2.5.1/r.xml", "torch-2.10.0/r.xml", ("2.5.1", "2.10.0")),
        ("rocm6.2.4.xml", "rocm6.3.1.xml", ("rocm6.2.4", "rocm6.3.1")),
        ("len-8192.xml", "len-16384.xml", ("len8192", "len16384")),
        ("n=100000-4711.xml", "n=200000-123456.xml", ("n=100000", "n=200000")),
        ("ops-12.30.11.xml", "ops-9.31.07.xml", ("", "")),
        ("size-20260131.xml", "size-2026.2.1.xml", ("", "")),
        ("ops-1.xml", "ops-2.xml", ("", "")),
        ("shard_1_of_4/test.xml", "shard_1_of_4/test_attempts/attempt_1.xml", ("", "")),
        ("ops-2026-01-31T12:00:00.xml", "ops-2026-01-31T12:07:30.xml", ("", "")),
        ("test_ops-9f2c41d7e0a3b658.xml", "test_ops-c01dbeef7a6e2f11.xml", ("", "")),
        ("tmp.Xk3PqL09zA/r.xml", "tmp.b7TTwe1RsQ/r.xml", ("", "")),
        ("ops-Jan31-23h59.xml", "ops-Feb01-00h04.xml", ("", "")),
        ("1.0qps.xml", "2.0qps.xml", ("1.0qps", "2.0qps")),
        ("first.xml", "second.xml", ("", "")),
        ("unit.xml", "rerun.xml", ("", "")),
    ],
)
def test_the_words_in_which_two_paths_differ(first, second, settings):
    found = names({first: junit(["only"], ["both"]), second: junit(["both", "other"])})
    one, two = (f"both [{setting}]" if setting else "both" for setting in settings)
    assert found == [["only", one], [two, "other"]]


def test_a_retry_joins_the_file_that_it_retries():
    for folder in ("out", "with-retries"):
        assert names({f"{folder}/gpu.xml": junit(["a"], ["b"]), f"{folder}/x.xml": junit(["b"])}) == [["a", "b"], ["b"]]
    files = {"gloo.xml": junit(failed=["a"]), "nccl.xml": junit(failed=["a"]), "nccl-retry.xml": junit(["a"])}
    assert names(files) == [["a [gloo]"], ["a [nccl]"], ["a [nccl]"]]


def test_a_test_that_runs_in_only_one_file_keeps_its_name():
    files = {"cpu.xml": junit(["a"], skipped=["b"]), "gpu.xml": junit(["b"], skipped=["a"])}
    assert names(files) == [["a", "b"], ["b", "a"]]


@pytest.fixture
def run(tmp_path):
    """A function that stores a run of a job. It returns the job's names, and the warnings that it gets if it passes."""
    numbers = count()

    def add(files, job="test", source=""):
        number = next(numbers)
        observed = JobObservation(project="p", source=source or str(number), job=job, time=number, conclusion="success")
        store.results.add(observed, [read(content, path) for path, content in files.items()])
        known = store.results.names("p")
        found = [known[test] for test in store.results.tally(observed).seconds]
        found += (series.benchmark for series in store.results.series([observed]))
        return sorted(found), store.results.check_passing_job(observed, store.observations.earlier_runs(observed, ""))

    with Store(tmp_path) as store:
        yield add


def test_a_name_stays_when_the_job_ends_before_its_other_settings(run):
    first, second, third = (junit(["a"], seconds=seconds) for seconds in (1, 2, 3))
    assert run({"junit.xml": first}) == (["a"], [])
    files = {"nccl-fp16.xml": first, "nccl-fp32.xml": second, "gloo-fp16.xml": third}
    assert run(files) == (["a [gloo fp16]", "a [nccl fp16]", "a [nccl fp32]"], [])
    assert run({"nccl-fp16.xml": first, "nccl-fp32.xml": second}) == (
        ["a [nccl fp16]", "a [nccl fp32]"],
        ["it lost 1 test that it used to run: a [gloo fp16]"],
    )
    for _ in range(8):
        assert run({"nccl-fp16.xml": junit(failed=["a"])})[0] == ["a [nccl fp16]"]
    assert run({"nccl-fp16.xml": first}, job="other")[0] == ["a"]


def test_a_known_setting_is_not_taken_for_a_retry(run):
    run({"nccl.xml": junit(["a", "b"]), "gloo.xml": junit(["b"])})
    assert run({"nccl.xml": junit(["a"], ["b"]), "gloo.xml": junit(["b"])})[0] == ["a", "b [gloo]", "b [nccl]"]


def test_settings_that_are_added_to_a_job_one_by_one(run):
    for source in ("first", "second"):
        run({"nccl.xml": junit(failed=["a"])}, source=source)
        assert run({"gloo.xml": junit(["a"])}, source=source)[0] == ["a", "a [gloo]"]


def test_benchmarks_have_settings_too(run):
    fast, slow = (f"benchmark,value,unit\ngemm,{value},ms\n" for value in (1, 2))
    assert run({"out.csv": fast}) == (["gemm"], [])
    assert run({"fp16.csv": fast, "fp32.csv": slow}) == (["gemm [fp16]", "gemm [fp32]"], [])
    assert run({"fp16.csv": fast})[0] == ["gemm [fp16]"]


def test_an_error_outside_the_tests_is_not_missed_once_it_is_fixed(run):
    run({"r.xml": junit(["a"]).replace("</testsuite>", '<error message="no GPU"/></testsuite>')})
    assert run({"r.xml": junit(["a"])}) == (["a"], [])
