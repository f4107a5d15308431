"""`stoker check` finds the known faults of the reference workflows, and no others."""

from support.shared import SHARED, needs_shared

EXPECTED = {
    "nightly.yml": {
        "gpu-job-without-timeout": "run-python-unit-tests:",
        "test-failure-ignored": "|| true",
        "artifact-name-collision": "name: pytest-report",
        "artifact-name-invalid": "name: pytest-report",
    },
    "hrx.yml": {
        "concurrency-never-shared": "group:",
        "fork-reaches-gpu-runner": "hrx-build:",
        "step-timeout-exceeds-job": "timeout-minutes: 20",
    },
    "triton-test.yml": {
        "gpu-job-without-timeout": "triton:",
        "fork-reaches-gpu-runner": "triton:",
        "kills-foreign-gpu-processes": "kill -9",
    },
    "gpu.yml": {},
    "ci.yml": {},
}


@needs_shared
def test_each_fault_is_found_on_its_line(box):
    findings = box.stoker("check", "--json", SHARED / "workflows", status=1).json["findings"]
    for name, expected in EXPECTED.items():
        lines = (SHARED / "workflows" / name).read_text().split("\n")
        found = [finding for finding in findings if finding["file"].endswith(f"/{name}")]
        assert sorted(finding["rule"] for finding in found) == sorted(expected)
        for finding in found:
            assert expected[finding["rule"]] in lines[finding["line"] - 1]
            assert finding["severity"] == "warning"
            assert finding["hint"]
