"""How test tools record retries, skips, expected failures and errors outside a test, on samples in their shapes."""

import pytest
from support.reports import outcomes, read

from stoker.reports.formats import xml_stream

FAILURE = '<failure message="wrong sum"/>'
TEARDOWN = '<error message="failed on teardown with busy"/>'
RERUN = '<rerun message="wrong sum"/>'


def case(name, body="", attributes='time="0.1"'):
    return f'<testcase name="{name}" {attributes}>{body}</testcase>'


def suite(*cases, attributes='name="s"'):
    return f"<testsuite {attributes}>{''.join(cases)}</testsuite>"


def pytest_suite(tests, *cases, failures=0, errors=0, name="pytest"):
    totals = f'errors="{errors}" failures="{failures}" skipped="0" tests="{tests}"'
    return suite(*cases, attributes=f'name="{name}" {totals} time="1" timestamp="t" hostname="h"')


def summary(report):
    return ", ".join(f"{test} {outcome}" for test, outcome in outcomes(report))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        pytest.param(pytest_suite(2, case("a"), case("a", FAILURE), failures=1), "a passed, a failed", id="run twice"),
        pytest.param(pytest_suite(2, case("a"), case("b"), case("a")), "a failed, b passed, a passed", id="xdist"),
        pytest.param(pytest_suite(1, case("a"), case("a"), name="gpu"), "a failed, a passed", id="renamed suite"),
        pytest.param(pytest_suite(2, case("a"), case("a", TEARDOWN), errors=1), "a failed, a failed", id="teardown"),
        pytest.param(
            pytest_suite(9, case("a"), case("a"), case("b")), "a failed, a passed, b passed", id="beside subtests"
        ),
        pytest.param(
            pytest_suite(3, case("a"), case("a", FAILURE), case("b"), failures=1),
            "a failed, a failed, b passed",
            id="as many subtests as retries",
        ),
        pytest.param(pytest_suite(9, case("a"), case("a")), "a passed, a passed", id="subtests run twice"),
        pytest.param(pytest_suite(1, case("a", RERUN * 2)), "a failed, a failed, a passed", id="PyTorch, one case"),
        pytest.param(
            pytest_suite(1, case("a", RERUN), case("a", FAILURE), failures=1),
            "a failed, a failed",
            id="PyTorch, a case for each try",
        ),
        pytest.param(pytest_suite(1, case("a")) + pytest_suite(1, case("a")), "a passed, a passed", id="appended"),
        pytest.param(
            suite(case("a", f'{FAILURE}<rerunError message="m"><stackTrace>t</stackTrace></rerunError>')),
            "a failed, a failed",
            id="Surefire",
        ),
        pytest.param(suite(case("", "<error/>", 'classname="K"')), "K (outside a test) failed", id="@BeforeClass"),
        pytest.param(suite(case("", FAILURE, 'classname=""')), "s (outside a test) failed", id="SetUpTestSuite"),
        pytest.param(suite("<error>no GPU</error>", case("a")), "s (outside a test) failed, a passed", id="suite"),
        pytest.param(
            suite(case("a", f'<skipped message="TEST_CASE tagged with !mayfail"/>{FAILURE}'), case("b", FAILURE)),
            "a skipped, b failed",
            id="Catch2",
        ),
        pytest.param(suite(case("a", f"<skipped/>{FAILURE}")), "a failed", id="a subtest skipped, and one failed"),
        pytest.param(
            suite(case("a", '<failure type="WARN_EQ"/>'), attributes='failures="1"'), "a passed", id="doctest"
        ),
        pytest.param(suite(case("a", "", 'status="run" result="skipped" time="0"')), "a skipped", id="old GoogleTest"),
        pytest.param(
            suite(case("test_a (i=1)", FAILURE), case("test_a (i=2)", FAILURE), attributes='name="T-20260131120000"'),
            "test_a failed",
            id="unittest's subtests",
        ),
    ],
)
def test_each_try_counts_once(content, expected):
    report = read(content)
    assert (summary(report), report.problem) == (expected, "")


def test_a_retry_that_never_ended_is_not_a_pass():
    interrupted = read(pytest_suite(1, case("a"), case("b"), '<testcase time="0"/>'))
    assert (summary(interrupted), interrupted.problem) == ("a passed", "the run was interrupted during a test")
    whole = pytest_suite(1, case("a"), case("a"), case("a", FAILURE), failures=1)
    assert summary(read(whole[: whole.index("<failure")])) == "a failed"


def test_a_failure_that_is_only_counted_is_a_problem():
    assert "lists no test that failed" in read(suite(case("a"), attributes='name="s" errors="1"')).problem


@pytest.mark.parametrize(
    "bad", [b"\xff", b"\xe2\x82", b"\0", b"\x1b[0m", b"&#27;", b"&#x0;", b"&#xD800;", b"&#99999999;", b"\xef\xbf\xbe"]
)
def test_a_character_that_xml_forbids_costs_nothing(bad, monkeypatch):
    content = suite(case("a", '<failure message="got @ &#233;">@</failure>'), case("b")).encode().replace(b"@", bad)
    for size in (20, 23, 29, 1000):
        monkeypatch.setattr(xml_stream, "_CHUNK", size)
        report = read(content)
        assert (summary(report), report.problem) == ("a failed, b passed", "")
        assert "é" in report.failures[0]


@pytest.mark.parametrize(
    "failure", ['<failure message="a < b"/>', '<error message="a "b""/>', "<failure>a && <b></failure>"]
)
def test_reading_goes_on_after_markup_that_was_not_escaped(failure, monkeypatch):
    content = f"<testsuites>\n{suite(case('a'), case('b', failure), case('c'))}{suite(case('d'))}</testsuites>"
    for size in (50, 1000):
        monkeypatch.setattr(xml_stream, "_CHUNK", size)
        report = read(content)
        assert summary(report) == "a passed, b failed, c passed, d passed"
        assert report.problem.startswith("line 2: ")


def test_a_programs_output_may_surround_a_file_that_is_named_as_xml():
    content = f'Using device 0\n<?xml version="1.0"?>\n{suite(case("a", FAILURE))}\nDone\n'
    report = read(content, "out.xml")
    assert (summary(report), report.problem) == ("a failed", "")
    assert read(content, "build.log") is None
