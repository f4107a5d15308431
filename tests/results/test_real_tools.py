"""The readers, on files that the real tools write while the test runs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.reports import outcomes, read, values

from stoker.reports.duplicates import remove_duplicates

PYTHON_TESTS = """
import pytest

@pytest.fixture
def bad_teardown():
    yield
    raise RuntimeError("the GPU stayed busy")

def test_passes(): pass
def test_fails(): assert 1 + 1 == 3, "wrong sum"
def test_fails_twice(bad_teardown): assert False
def test_teardown(bad_teardown): pass
@pytest.mark.skip
def test_skipped(): pass
@pytest.mark.xfail
def test_expected(): assert False
class TestShapes:
    @pytest.mark.parametrize("shape", ["1.5x<2>"])
    def test_shape(self, shape): pass
def test_speed(benchmark): benchmark.pedantic(sum, ([1, 2],), rounds=3)
"""

RETRIED_TESTS = """
import itertools, pytest, unittest

tries = itertools.count()
retried = pytest.mark.flaky(reruns=2)

@pytest.fixture
def bad_teardown():
    yield
    raise RuntimeError("the GPU stayed busy")

def test_passes(): pass
@retried
def test_always(): assert False, "wrong sum"
@retried
def test_flaky(): assert next(tries)
@retried
def test_teardown(bad_teardown): pass
@pytest.mark.flaky(reruns=0)
class TestShapes(unittest.TestCase):
    def test_subtests(self):
        for size in range(3):
            with self.subTest(size=size):
                assert size
def test_interrupted(): raise KeyboardInterrupt
"""

GOOGLE_TESTS = """
#include <gtest/gtest.h>
TEST(Gemm, Passes) {}
TEST(Gemm, Fails) { EXPECT_EQ(1, 2) << "off by one"; EXPECT_TRUE(false); }
TEST(Gemm, Skips) { GTEST_SKIP(); }
TEST(Gemm, DISABLED_Off) {}
struct Sized : testing::TestWithParam<int> {};
TEST_P(Sized, Fits) {}
INSTANTIATE_TEST_SUITE_P(Small, Sized, testing::Values(8));
"""

GOOGLE_BENCHMARKS = """
#include <benchmark/benchmark.h>
static void Copy(benchmark::State& state) {
  for (auto _ : state) benchmark::DoNotOptimize(state.range(0));
  state.counters["zero"] = 0;
}
BENCHMARK(Copy)->Arg(8)->Iterations(50)->Unit(benchmark::kMicrosecond);
static void NoCard(benchmark::State& state) { state.SkipWithError("no device"); }
BENCHMARK(NoCard);
BENCHMARK_MAIN();
"""

CMAKE = """
cmake_minimum_required(VERSION 3.21)
project(sample NONE)
enable_testing()
add_test(passes true)
add_test(fails sh -c "echo NaN at index 3; exit 1")
add_test(missing /no/such/program)
add_test(skips sh -c "exit 7")
set_tests_properties(skips PROPERTIES SKIP_RETURN_CODE 7)
add_test(off true)
set_tests_properties(off PROPERTIES DISABLED 1)
add_test(nowhere true)
set_tests_properties(nowhere PROPERTIES WORKING_DIRECTORY /dev/null/folder)
"""


def call(folder, *command):
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def build(folder, source, header, *libraries):
    if not (shutil.which("g++") and Path("/usr/include", header).exists()):
        pytest.skip(f"needs g++ and {header}")
    (folder / "main.cc").write_text(source)
    done = call(folder, "g++", "main.cc", "-o", "main", *libraries, "-pthread")
    assert done.returncode == 0, done.stderr


def cut_everywhere(content):
    """However a file is cut, once it can be recognised there is a warning, and no result is made up."""
    whole = read(content)
    for end in range(len(content) // 2, len(content.rstrip()), 37):
        report = read(content[:end])
        assert "cut off" in report.problem or report.problem == whole.problem != ""
        assert set(outcomes(report)) <= set(outcomes(whole))
        assert set(report.measurements) <= set(whole.measurements)


def test_pytest_and_its_plugins(tmp_path):
    (tmp_path / "gpu").mkdir()
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "gpu/test_ops.py").write_text(PYTHON_TESTS)
    (tmp_path / "gpu/test_broken.py").write_text("import no_such_module")
    flags = ("--junitxml=a", "--json-report", "--json-report-file=b", "--benchmark-json=c", "--report-log=d")
    call(tmp_path, sys.executable, "-m", "pytest", "--continue-on-collection-errors", *flags)
    xml, document, timed, log = (read((tmp_path / name).read_bytes()) for name in "abcd")

    assert (xml.format, document.format, timed.format) == ("pytest", "pytest-json-report", "pytest-benchmark")
    for report in (xml, document, log):
        assert outcomes(report) == [
            ("gpu/test_broken.py", "failed"),
            ("gpu/test_ops.py::test_passes", "passed"),
            ("gpu/test_ops.py::test_fails", "failed"),
            ("gpu/test_ops.py::test_fails_twice", "failed"),
            ("gpu/test_ops.py::test_teardown", "failed"),
            ("gpu/test_ops.py::test_skipped", "skipped"),
            ("gpu/test_ops.py::test_expected", "skipped"),
            ("gpu/test_ops.py::TestShapes::test_shape[1.5x<2>]", "passed"),
            ("gpu/test_ops.py::test_speed", "passed"),
        ]
        assert "no_such_module" in report.failures[0]
        assert "wrong sum" in report.failures[2]
        assert "the GPU stayed busy" in report.failures[4]
        assert not report.problem
    assert sum(len(report.tests) for report in remove_duplicates([xml, document, log])) == 9
    median = json.loads((tmp_path / "c").read_text())["benchmarks"][0]["stats"]["median"]
    assert values(timed) == [("gpu/test_ops.py::test_speed", median, "s", "lower")]
    for name in "abc":
        cut_everywhere((tmp_path / name).read_bytes())


def test_pytest_with_retries_subtests_and_an_interrupt(tmp_path):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test_a.py").write_text(RETRIED_TESTS)
    flags = ("--junitxml=a", "--report-log=b", "--json-report", "--json-report-file=c")
    call(tmp_path, sys.executable, "-m", "pytest", "--tb=line", *flags)
    xml, log, document = (read((tmp_path / name).read_bytes()) for name in "abc")

    def tries(*reports):
        found = {}
        for test, outcome in (pair for report in reports for pair in outcomes(report)):
            found.setdefault(test.rpartition("::")[2], []).append(outcome)
        return found

    expected = {
        "test_passes": ["passed"],
        "test_always": ["failed"] * 3,
        "test_flaky": ["failed", "passed"],
        "test_teardown": ["failed"] * 3,
        "test_subtests": ["failed"],
    }
    assert tries(xml) == tries(log) == tries(*remove_duplicates([document, xml, log])) == expected
    assert tries(document)["test_always"] == ["failed"]
    assert "test_interrupted" not in tries(document)
    for report in (xml, log, document):
        assert "interrupted" in report.problem
        assert "wrong sum" in report.failures[1]
    killed = read(b"".join((tmp_path / "b").read_bytes().splitlines(keepends=True)[:-2]))
    assert (tries(killed), killed.problem) == (expected, "it is cut off before the end of pytest's session")


def test_pytest_that_selects_nothing_or_only_sums_up(tmp_path):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test_a.py").write_text("def test_a(): assert False")
    pytest_command = (sys.executable, "-m", "pytest", "--json-report")
    call(tmp_path, *pytest_command, "-k", "absent", "--junitxml=a", "--json-report-file=b")
    for name in "ab":
        report = read((tmp_path / name).read_bytes())
        assert (report.holds_tests, report.tests, report.problem) == (True, [], "")
    call(tmp_path, *pytest_command, "--json-report-summary", "--json-report-file=c")
    assert "--json-report-summary" in read((tmp_path / "c").read_bytes()).problem


@pytest.mark.skipif(not (shutil.which("ctest") and shutil.which("make")), reason="needs CMake and make")
def test_ctest(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(CMAKE)
    call(tmp_path, "cmake", ".")
    assert "3 tests failed" in call(tmp_path, "ctest", "--output-junit", "out").stdout
    report = read((tmp_path / "out").read_bytes())
    assert report.format == "ctest"
    assert outcomes(report) == [
        ("passes", "passed"),
        ("fails", "failed"),
        ("missing", "failed"),
        ("skips", "skipped"),
        ("off", "skipped"),
        ("nowhere", "failed"),
    ]
    assert "NaN at index 3" in report.failures[1]
    assert report.seconds[0] > 0


def test_googletest(tmp_path):
    build(tmp_path, GOOGLE_TESTS, "gtest/gtest.h", "-lgtest_main", "-lgtest")
    call(tmp_path, "./main", "--gtest_output=xml:out")
    report = read((tmp_path / "out").read_bytes())
    assert report.format == "googletest"
    assert outcomes(report) == [
        ("Gemm.Passes", "passed"),
        ("Gemm.Fails", "failed"),
        ("Gemm.Skips", "skipped"),
        ("Gemm.DISABLED_Off", "skipped"),
        ("Small/Sized.Fits/0", "passed"),
    ]
    assert report.failures[1].count("off by one") == 1
    cut_everywhere((tmp_path / "out").read_bytes())
    call(tmp_path, "./main", "--gtest_output=json:document")
    document = read((tmp_path / "document").read_bytes())
    assert (outcomes(document), document.problem) == (outcomes(report), "")
    assert "off by one" in document.failures[1]
    for kind in ("xml", "json"):
        call(tmp_path, "./main", "--gtest_list_tests", f"--gtest_output={kind}:list")
        assert read((tmp_path / "list").read_bytes()) is None


def test_google_benchmark(tmp_path):
    build(tmp_path, GOOGLE_BENCHMARKS, "benchmark/benchmark.h", "-lbenchmark")
    call(tmp_path, "./main", "--benchmark_repetitions=3", "--benchmark_out=all")
    only = ("--benchmark_report_aggregates_only=true", "--benchmark_filter=Copy")
    call(tmp_path, "./main", "--benchmark_repetitions=3", "--benchmark_out=summed", *only)

    def expected(name, key, wanted):
        runs = json.loads((tmp_path / name).read_text())["benchmarks"]
        chosen = [run for run in runs if run.get(key) == wanted and run["name"].startswith("Copy")]
        return [("Copy/8/iterations:50", run["real_time"], "us", "lower") for run in chosen]

    report = read((tmp_path / "all").read_bytes())
    assert len(report.measurements) == 3
    assert values(report) == expected("all", "run_type", "iteration")
    assert report.problem == "the benchmark NoCard failed: no device"
    report = read((tmp_path / "summed").read_bytes())
    assert len(report.measurements) == 1
    assert values(report) == expected("summed", "aggregate_name", "median")
    cut_everywhere((tmp_path / "summed").read_bytes())
