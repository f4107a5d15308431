"""A file as people save it gives the clean result, or a problem that names the cause."""

import json

import pytest
from support.reports import json_lines, junit, outcomes, read, values

XML = junit(["größe"], ["b"])
CSV = "test,outcome\ngröße,passed\nb,failed\n"
ROWS = [{"test": "größe", "outcome": "passed"}, {"test": "b", "outcome": "failed"}]
ARRAY = json.dumps(ROWS, ensure_ascii=False, indent=1)
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


def declared(encoding):
    return f'<?xml version="1.0" encoding="{encoding}"?>{XML}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_states_the_encoding(encoding):
    for content in (XML, declared("utf-8"), CSV, ARRAY, LINES):
        report = read(f"\ufeff{content}".encode(encoding))
        assert (outcomes(report), report.problem) == ([("größe", "passed"), ("b", "failed")], "")


def test_an_xml_declaration_states_the_encoding():
    assert read(declared("windows-1252").encode("cp1252")).tests == ["größe", "b"]
    assert read(declared("ebcdic-x")).problem == "it declares the unknown encoding 'ebcdic-x'"
    assert "is not UTF-16 text" in read(declared("utf-16")).problem


def test_invalid_bytes_in_xml_are_a_problem_only_in_a_name():
    assert not read(junit(failed=["a"], message="größe").encode("cp1252")).problem
    report = read(junit(["aé"], ["aè"]).encode("cp1252"))
    assert len(report.tests) == 2 and report.problem.startswith("the name a\ufffd has bytes that are not valid text")


def test_no_encoding_is_guessed():
    for content in (XML, CSV, LINES):
        report = read(content.encode("utf-16-le"))
        assert not report.tests and "no byte order mark" in report.problem
    for content, line in ((CSV, 2), (LINES, 1), (ARRAY, 3)):
        report = read(content.encode("cp1252"))
        assert outcomes(report) == [("b", "failed")]
        assert report.problem == f"line {line} is not UTF-8 text; save the file as UTF-8"


@pytest.mark.parametrize(
    ("cells", "numbers", "refused"),
    [
        (["1,82", "0,125", "1,5e-3"], [1.82, 0.125, 0.0015], ""),
        (["1,234", "2,5", "1.234,5"], [1.234, 2.5, 1234.5], ""),
        (["1.234", "1,234.5"], [1.234, 1234.5], ""),
        (["1,234", "7"], [7], "1,234"),
        (["1.234", "2,5"], [2.5], "1.234"),
    ],
)
def test_a_comma_is_decimal_only_if_the_file_shows_it(cells, numbers, refused):
    report = read("benchmark;value;unit\n" + "".join(f"gemm;{cell};ms\n" for cell in cells))
    assert [value for _, value, _, _ in values(report)] == numbers
    assert report.problem.endswith(f"not '{refused}'") if refused else not report.problem


def test_a_duration_is_read_or_named():
    for content in (junit(["a"], seconds="3,1"), json_lines({"test": "a", "outcome": "passed", "seconds": "3,1"})):
        assert (read(content).seconds, read(content).problem) == ([3.1], "")
        report = read(content.replace("3,1", "3 min"))
        assert outcomes(report) == [("a", "passed")]
        assert report.problem == "the duration of a must be a plain number of seconds, not '3 min'"


def test_invisible_differences_do_not_split_a_name():
    spellings = ("é 1", "e\u0301 1", "é\xa01", "\x1b[32mé 1\x1b[0m", "é 1\0")
    report = read(json_lines(*({"benchmark": name, "value": 1, "unit": "s"} for name in spellings)))
    assert [name for name, *_ in values(report)] == ["é 1"] * len(spellings)


def test_a_programs_output_may_come_before_a_file_that_is_named_as_json():
    content = f"[INFO] Using device 0\n{ARRAY}"
    assert outcomes(read(content, "out.json")) == [("größe", "passed"), ("b", "failed")]
    assert read(content, "build.log") is None
