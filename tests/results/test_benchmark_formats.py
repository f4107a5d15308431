"""NVBench, vLLM, SGLang and github-action-benchmark, on samples that were written from their source code."""

import io
import json

import pytest
from support.reports import json_lines, read, values

from stoker.errors import StokerError
from stoker.reports.history_file import read_benchmarks


def test_nvbench():
    def state(name, **times):
        summaries = [
            {"tag": f"nv/{kind}/time/gpu/mean", "data": [{"name": "value", "type": "float64", "value": value}]}
            for kind, value in times.items()
        ]
        return {"name": name, "summaries": summaries or None}

    states = [
        state("Device=0 T=F32", batch="1e-4", cold="2e-4"),
        state("Device=0 T=F64", batch="3e-4"),
        state("Device=0 T=I8") | {"is_skipped": True, "skip_reason": "Not supported"},
        state("Device=0 T=I4") | {"is_skipped": True, "skip_reason": "Unexpected error: out of memory"},
    ]
    report = read(json.dumps({"benchmarks": [{"name": "copy", "states": states}]}))
    assert values(report) == [("copy Device=0 T=F32", 2e-4, "s", "lower"), ("copy Device=0 T=F64", 3e-4, "s", "lower")]
    assert report.problem == "the benchmark copy Device=0 T=I4 failed: Unexpected error: out of memory"


SERVE = {"date": "20260131-120000", "label": None, "model_id": "m", "request_rate": "inf", "completed": 8, "failed": 0}
SERVE |= {"request_throughput": 2, "request_goodput": None, "output_throughput": 90, "itls": [[0.1]]}
SERVE |= {"std_ttft_ms": 1, "p99.9_ttft_ms": 48}
BATCH = {"run_name": "default", "batch_size": 4, "input_len": 16, "overall_throughput": 70}


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (
            SERVE,
            [
                ("vllm serve m request_throughput request_rate=inf", 2, "requests/s", "higher"),
                ("vllm serve m output_throughput request_rate=inf", 90, "tokens/s", "higher"),
                ("vllm serve m p99.9_ttft_ms request_rate=inf", 48, "ms", "lower"),
            ],
        ),
        (
            {"avg_latency": 1.5, "latencies": [1, 2], "percentiles": {"50": 1.5}},
            [("vllm latency avg_latency", 1.5, "s", "lower")],
        ),
        (
            {"elapsed_time": 2, "num_requests": 8, "requests_per_second": 4, "tokens_per_second": 64},
            [
                ("vllm throughput requests_per_second num_requests=8", 4, "requests/s", "higher"),
                ("vllm throughput tokens_per_second num_requests=8", 64, "tokens/s", "higher"),
            ],
        ),
        (
            {
                "dataset_name": "random",
                "request_rate": float("inf"),
                "server_info": {"model_path": "m", "x": "y" * 20_000},
            }
            | {"request_throughput": 3, "input_throughput": -1},
            [("sglang serving m request_throughput dataset_name=random request_rate=inf", 3, "requests/s", "higher")],
        ),
        (
            BATCH | {"prefill_latency": 0.2},
            [
                (
                    "sglang one-batch overall_throughput run_name=default batch_size=4 input_len=16",
                    70,
                    "tokens/s",
                    "higher",
                ),
                ("sglang one-batch prefill_latency run_name=default batch_size=4 input_len=16", 0.2, "s", "lower"),
            ],
        ),
    ],
)
def test_vllm_and_sglang(run, expected):
    assert values(read(json.dumps(run, indent=4))) == expected
    appended = read(json_lines(run, run))
    assert (values(appended), appended.problem) == (expected * 2, "")


def test_requests_that_failed_are_a_problem():
    report = read(json.dumps(SERVE | {"completed": 0}))
    assert (report.measurements, report.problem) == ([], "every request of vllm serve m failed")
    assert read(json.dumps(SERVE | {"failed": 3})).problem == "3 of the requests of vllm serve m failed"


def test_custom_results_need_a_direction():
    rows = [{"name": "gemm", "unit": "ms", "value": 1.8, "range": "3"}, {"name": "hits", "unit": "%", "value": "90"}]
    report = read(json.dumps(rows))
    assert values(report) == [("gemm", 1.8, "ms", "lower")]
    assert "the unit '%' does not tell" in report.problem
    assert read(json.dumps([{"sensors": rows}])) is None


def entry(number, tool, **benches):
    rows = [{"name": name, "value": value, "unit": unit} for name, (value, unit) in benches.items()]
    return {"commit": {"id": f"c{number}"}, "date": 1_760_000_000_000 + 1000 * number, "tool": tool, "benches": rows}


def data_js(**suites):
    return "window.BENCHMARK_DATA = " + json.dumps({"lastUpdate": 1, "repoUrl": "", "entries": suites}, indent=2)


def test_the_direction_in_a_history_and_its_suites():
    content = data_js(
        cuda=[entry(2, "customBiggerIsBetter", free=(8, "GB"), hits=(None, "%"))],
        rocm=[entry(1, "jmh", free=(3, "ops/s"), allocs=(4, "allocs/op"))],
    )
    for text in (content, content.partition("= ")[2]):
        jobs, series = read_benchmarks(io.BytesIO(text.encode()), "data.js")
        assert [(job.commit, job.time) for job in jobs] == [("c1", 1_760_000_001), ("c2", 1_760_000_002)]
        assert [(one.benchmark, one.better, one.samples) for one in series] == [
            ("allocs", "lower", [(1, 4)]),
            ("free [cuda]", "higher", [(0, 8)]),
            ("free [rocm]", "higher", [(1, 3)]),
        ]
    with pytest.raises(StokerError, match=r"data\.js: it is cut off"):
        read_benchmarks(io.BytesIO(content[:-40].encode()), "data.js")


def test_a_history_is_ingested_as_it_grows_and_continued_by_custom_results(box):
    entries = [entry(n, "customBiggerIsBetter", score=(100 + n % 3 / 10 - 20 * (n >= 12), "points")) for n in range(24)]
    for count in (10, 24):
        box.write("gh-pages/data.js", data_js(suite=entries[:count]))
        box.stoker("ingest", "gh-pages")
    box.write("new.json", json.dumps([{"name": "score", "unit": "points", "value": 80}]))
    box.stoker("ingest", "new.json", "--better", "higher", "--commit", "c24", "--branch", "")
    report = box.stoker("bench", "--json", status=1).json
    assert [finding["commit"] for finding in report["regressions"]] == ["c12"]
    assert [len(series["points"]) for series in report["series"]] == [25]
