"""The readers on written samples: llama.cpp's formats, the plain form, and files that are broken or hostile."""

import io
import json
import subprocess
import sys
import zipfile

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.reports import json_lines, junit, outcomes, read, values

from stoker.masking.masker import Masker
from stoker.reports import archives, readers
from stoker.reports.builder import ReportBuilder
from stoker.reports.duplicates import remove_duplicates
from stoker.reports.formats import registry, streams
from stoker.results.model import ParsedReport

CONSOLE = """\
ggml_cuda_init: found 1 CUDA devices:
Testing 2 devices

Backend 1/2: CUDA0
  Device description: A GPU
  ADD(type=f32,ne=[1,1]): \x1b[1;32mOK\x1b[0m
[MUL_MAT] NaN at index 3 (CUDA0=nan CPU=0.5)   MUL_MAT(type_a=f16,m=16): \x1b[1;31mFAIL\x1b[0m
  ROPE(type=f16): [ROPE] NMSE = 0.2 > 0.1 FAIL
  POOL_2D(type=q4_0): not supported [CUDA0]
  SUM(type=f32): a line of standard error
OK
  2/4 tests passed

Failing tests:
  MUL_MAT(type_a=f16,m=16)
  Backend CUDA0: \x1b[1;31mFAIL\x1b[0m
Backend 2/2: CPU
  Skipping CPU backend
1/2 backends passed
FAIL
"""
OPS_CSV = """\
"backend_name","op_name","op_params","test_mode","supported","error_message","backend_reg_name"
"CUDA0","ADD","type=f32,ne=[1,1]","test","1","","CUDA"
[MUL_MAT] ERR = 0.2 > 0.1, sadly "CUDA0","MUL_MAT","m=16","test","1","test failed","CUDA"
a warning
"CUDA0","POOL_2D","type=q4_0","test","0","not supported","CUDA"
"""
INSERT = (
    "INSERT INTO test_backend_ops (backend_name, op_name, op_params, test_mode, supported, passed, time_us) VALUES "
)
OPS_SQL = f"""\
CREATE TABLE IF NOT EXISTS test_backend_ops (
  op_name TEXT
);
{INSERT}('CUDA0', 'ADD', 'type=f32,ne=[1,1]', 'test', '1', '1', '0.0');
[MUL_MAT] ERR = 0.2 > 0.1 {INSERT}('CUDA0', 'MUL_MAT', 'm=16', 'test', '1', '0', '0.0');
{INSERT}('CUDA0', 'POOL_2D', 'type=q4_0', 'test', '0', '0', '0.0');
{INSERT}('CUDA0', 'ADD', 'n=1', 'perf', '1', '1', '2.5');
"""
HRX = {"case": "MUL_MAT_f32_16x1", "op": "MUL_MAT", "backend": "HRX0"}
BENCH = {"build_commit": "abc", "model_filename": "m.gguf", "model_type": "llama 7B", "backends": "CUDA"}
BENCH |= {
    "n_gpu_layers": 99,
    "flash_attn": True,
    "poll": 50,
    "n_prompt": 512,
    "n_gen": 0,
    "n_depth": 0,
    "avg_ts": 7100.5,
}
PLAIN = "benchmark,value,unit\ngemm,1.5,ms\ncopy,900,GB/s\n"


def test_the_console_of_test_backend_ops():
    report = read(CONSOLE)
    assert outcomes(report) == [
        ("ADD(type=f32,ne=[1,1]) [CUDA0]", "passed"),
        ("MUL_MAT(type_a=f16,m=16) [CUDA0]", "failed"),
        ("ROPE(type=f16) [CUDA0]", "failed"),
        ("POOL_2D(type=q4_0) [CUDA0]", "skipped"),
        ("SUM(type=f32) [CUDA0]", "passed"),
    ]
    assert report.failures == {1: "[MUL_MAT] NaN at index 3 (CUDA0=nan CPU=0.5)", 2: "[ROPE] NMSE = 0.2 > 0.1"}
    assert not report.problem
    assert read(CONSOLE[: CONSOLE.index("a line")]).problem == "it is cut off in SUM(type=f32) [CUDA0]"
    assert read(CONSOLE[: CONSOLE.index("  ROPE")]).problem == "it is cut off before its total"


def test_timings_on_the_console():
    line = "  ADD(n=1):       8190 runs -     2.51 us/run -   48 kB/run - \x1b[1;34m  18.2 GB/s\x1b[0m\n"
    report = read(f"Backend 1/1: ROCm0\n{line}  ADD(n=2): not supported\n  Backend ROCm0: OK\n")
    assert values(report) == [("ADD(n=1) [ROCm0]", 2.51, "us", "lower")]
    assert not report.holds_tests and not report.problem


@pytest.mark.parametrize("content", [OPS_CSV, OPS_SQL])
def test_the_tables_of_test_backend_ops(content):
    report = read(content)
    assert outcomes(report) == [
        ("ADD(type=f32,ne=[1,1]) [CUDA0]", "passed"),
        ("MUL_MAT(m=16) [CUDA0]", "failed"),
        ("POOL_2D(type=q4_0) [CUDA0]", "skipped"),
    ]
    assert "ERR = 0.2 > 0.1" in report.failures[1]
    assert values(report) == ([("ADD(n=1) [CUDA0]", 2.5, "us", "lower")] if content is OPS_SQL else [])
    assert not report.problem
    assert "cut off" in read(content[:-4]).problem
    assert "'test_mode' must be" in read(content.replace("'test'", "'x'").replace('"test"', '"x"')).problem
    assert "must be 0 or 1" in read(content.replace("'0'", "''").replace('"0"', '""')).problem


def test_hrx_rows():
    report = read(
        json_lines(
            HRX | {"supported": True, "passed": True, "status": "OK"},
            HRX | {"supported": True, "passed": False, "status": "FAIL"},
            HRX | {"supported": False, "passed": False, "status": "not supported [HRX0]"},
            HRX | {"runs": 10, "time_us": 4.5},
        )
    )
    assert outcomes(report) == [("MUL_MAT_f32_16x1 [HRX0]", word) for word in ("passed", "failed", "skipped")]
    assert values(report) == [("MUL_MAT_f32_16x1 [HRX0]", 4.5, "us", "lower")]


def test_llama_bench_has_the_same_names_in_each_layout():
    rows = [BENCH, BENCH | {"n_prompt": 0, "n_gen": 128, "n_depth": 512, "avg_ts": 120}]
    cells = [",".join(f'"{int(cell) if cell is True else cell}"' for cell in row.values()) for row in rows]
    with_log = f"ggml_cuda_init: found\n{json_lines(rows[0])}a warning\n{json_lines(rows[1])}"
    for content in (with_log, json.dumps(rows, indent=2), "\n".join([",".join(BENCH), *cells])):
        report = read(content)
        assert values(report) == [
            ("llama 7B pp512 [CUDA ngl=99 fa=1]", 7100.5, "tokens/s", "higher"),
            ("llama 7B tg128 @ d512 [CUDA ngl=99 fa=1]", 120, "tokens/s", "higher"),
        ]
        assert not report.problem
    varied = read(json_lines(BENCH, BENCH | {"poll": 0}))
    assert [sample.benchmark[-8:] for sample in varied.measurements] == ["poll=50]", " poll=0]"]


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ", "),
        'Nightly results\n\n"Benchmark","Value","Unit"\ngemm,1.5,ms\n,,\nBenchmark,Value,Unit\ncopy,900,GB/s',
        json_lines(
            {"benchmark": "gemm", "value": 1.5, "unit": "ms"},
            {"name": "copy", "value": 900, "unit": "GB/s", "better": "higher"},
        ),
    ],
)
def test_the_plain_form(content):
    report = read(content)
    assert values(report) == [("gemm", 1.5, "ms", "lower"), ("copy", 900, "GB/s", "higher")]
    assert not report.problem


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ('x,"1,234",ms', "line 2: 'value' must be a plain number such as 1234.5, not '1,234'"),
        ("x,nan,ms", "line 2: 'value' must be a plain number"),
        ("x,1,apples", "line 2: 'better' must be 'lower' or 'higher'"),
        (",1,ms", "line 2 has no 'benchmark'"),
        ("x,1,5,ms", "line 2 has 4 cells"),
    ],
)
def test_a_bad_row_costs_only_itself(row, problem):
    report = read(PLAIN.replace("unit\n", f"unit\n{row}\n"))
    assert report.problem.startswith(problem)
    assert len(report.measurements) == 2


@pytest.mark.parametrize(
    "content",
    [
        "",
        "name,value,unit\nwidth,3,cm\n",
        '<?xml version="1.0"?><project><testsuite/></project>',
        '{"name": "package", "scripts": {"test": "jest"}, "outcome": 1}',
        '{\n "runs": [{"benchmark": "a", "value": 1}]\n}',
        "Write <testsuite> to a file, with benchmark and value.",
        "Options:\n  LIMIT(size=3): the most to take\n",
        b"\x7fELF\0\0<testsuite>",
    ],
)
def test_other_files_are_no_reports(content):
    assert read(content) is None


def test_an_empty_file_is_known_by_its_name():
    assert read("", "out/junit.xml").problem == "it is empty"


def test_retries_and_control_characters_in_junit():
    case = '<testcase classname="a.B" name="c" time="1,5"><flakyFailure message="first \x1b[31mtry"/></testcase>'
    report = read(f"\n<?xml version='1.0'?><!-- note --><testsuites><testsuite>{case}<error/></testsuite></testsuites>")
    assert outcomes(report) == [("a.B.c", "failed"), ("a.B.c", "passed")]
    assert not report.problem


def test_entities_are_never_expanded(tmp_path):
    (tmp_path / "private").write_text("hidden")
    laughs = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 12))
    for declared in (f'<!ENTITY e0 "ha">{laughs}', f'<!ENTITY e11 SYSTEM "file://{tmp_path}/private">'):
        report = read(f'<!DOCTYPE testsuite [{declared}]><testsuite><testcase name="&e11;"/></testsuite>')
        assert "declares XML entities" in report.problem
        assert not report.tests


def test_limits(monkeypatch):
    assert "nest more than" in read("<testsuite>" * 200).problem
    assert "larger than 32 MiB" in read(f'<testsuite><testcase name="{"x" * 40_000_000}').problem
    assert "not valid JSON" in read('{"benchmarks": [{"real_time": ' + "[" * 100_000).problem
    long = read(junit(failed=["n" * 5000], message="m" * 50_000))
    assert len(long.tests[0]) < 1100 and len(long.failures[0]) < 4100
    monkeypatch.setattr("stoker.reports.builder.MAX_RESULTS", 1)
    assert "more than" in read(PLAIN).problem
    monkeypatch.setattr(readers, "MAX_SIZE", 10)
    assert "larger than" in read(PLAIN).problem


def test_a_secret_is_masked_before_a_message_is_shortened():
    secret = "s3cr3t<&>value-0123456789"
    for lead in range(1980, 2001, 5):
        content = junit(failed=[f"login[{secret}]"], message="x" * lead + secret + "y" * 9000)
        report = read(content, f"{secret}.xml", Masker([secret]).text)
        assert "s3c" not in repr(report)
        assert report.tests == ["login[***]"]


def test_json_is_read_the_same_wherever_its_chunks_end(monkeypatch):
    text = '{"a": 12.5e3, "list": [1, {"b": "]"}, -Infinity], "none": [], "z": true} {"a": 100}'
    for size in range(1, 20):
        monkeypatch.setattr(streams, "_CHUNK", size)
        fields = list(streams.JsonStream(io.StringIO(text), ReportBuilder(ParsedReport(), None)).fields())
        assert fields == [
            ("a", 12500),
            ("list", 1),
            ("list", {"b": "]"}),
            ("list", -float("inf")),
            ("z", True),
            ("a", 100),
        ]


def test_a_damaged_member_does_not_hide_the_others():
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("bad.xml", junit(["spoilt"]))
        archive.writestr("good.xml", junit(["fine"]))
        archive.writestr("node_modules/x/sample.xml", junit(["foreign"]))
    bad, good = archives.read_reports(io.BytesIO(packed.getvalue().replace(b"spoilt", b"sp0ilt")), "logs")
    assert (bad.file, bad.tests, good.tests) == ("logs/bad.xml", [], ["fine"])
    assert "cannot be unpacked" in bad.problem


def test_a_merge_is_dropped_and_a_loop_is_not():
    first, second, merged = read(junit(["a"])), read(junit(failed=["b"])), read(junit(["a"], ["b"]))
    assert remove_duplicates([merged, first, second, first]) == [first, second]
    assert remove_duplicates([merged], borrowed=[first, second]) == []
    rounds = [read(junit(["a", "b"]) + " " * count) for count in range(3)]
    assert remove_duplicates(rounds) == rounds
    assert remove_duplicates([read(PLAIN), read(PLAIN.replace(",", ";"))]) == [read(PLAIN)]


SAMPLES = [
    CONSOLE,
    OPS_CSV,
    OPS_SQL,
    PLAIN,
    json.dumps([BENCH]),
    json_lines(BENCH, BENCH),
    json_lines(HRX | {"passed": True}, HRX | {"time_us": 1}),
    json_lines({"test": "a", "outcome": "failed", "commit": "c", "seconds": 1, "message": "m"}),
    '<?xml version="1.0" encoding="utf-8"?>' + junit(["a"], ["b"], ["c"]),
    '{"created": 1, "duration": 1, "exitcode": 0, "summary": {"total": 1}, "tests": [{"nodeid": "a", "outcome": "x"}]}',
    '{"benchmarks": [{"name": "a", "real_time": 1, "time_unit": "s"}]}',
    '<testsuites><testsuite name="pytest" tests="1"><testcase name="a"/><testcase name="a"/><error/></testsuite>',
    json_lines({"$report_type": "TestReport", "nodeid": "a", "when": "call", "outcome": "failed", "longrepr": {}}),
    '{"failures": 0, "testsuites": [{"name": "S", "testsuite": [{"name": "a", "time": "1s"}]}]}',
    '{"benchmarks": [{"name": "a", "states": [{"name": "b", "summaries": [{"tag": "t", "data": []}]}]}]}',
    '{"completed": 1, "request_throughput": 1, "output_throughput": 2, "itls": [1]}',
    '{"entries": {"s": [{"commit": {"id": "c"}, "date": 1, "benches": [{"name": "a", "value": 1, "unit": "s"}]}]}}',
]
PIECES = [
    '"',
    "\n",
    ",",
    "[",
    "]",
    "{",
    "}",
    "null",
    "1e999",
    "\\ud800",
    "\0",
    "<",
    "&",
    "9" * 5000,
    "-",
    "é",
    "\r",
    "",
]


@settings(max_examples=250, deadline=None, database=None, derandomize=True)
@given(st.sampled_from(SAMPLES), st.data())
def test_no_damage_makes_a_reader_raise(sample, data):
    start = data.draw(st.integers(0, len(sample)))
    report = read(sample[:start] + data.draw(st.sampled_from(PIECES)) + sample[start + data.draw(st.integers(0, 6)) :])
    if report:
        assert len(report.tests) == len(report.seconds)
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(report), type=type(report)) == report


def test_every_registered_format_has_its_reader():
    for report_format in (*registry.FILE_FORMATS.values(), *registry.ROW_FORMATS.values()):
        assert callable(registry.load_reader(report_format.reader))


def test_detection_imports_no_reader_and_no_numpy():
    program = "import sys, stoker.reports.detection; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert [name for name in modules if name.startswith("stoker.reports.formats.")] == [registry.__name__]
    assert "numpy" not in modules
