"""`stoker usage` on history from `stoker import`."""

import msgspec
import pytest

from stoker.config.settings import RunnerConfig, Settings
from stoker.store.store import Store
from stoker.store.usage.report import usage_report


def test_imported_jobs_add_up_and_an_earlier_import_is_completed(box, github, run_import):
    run = github.run(days_ago=2)
    kept = run.job("build", labels=("self-hosted", "linux-mi300-8gpu"), start=60, end=1860)
    run.job("test", conclusion="failure", labels=("linux.g5.12xlarge.nvidia.gpu",), start=100, end=1000)
    run.job("lint", runner="GitHub Actions 3", labels=("ubuntu-latest",), start=0, end=360)
    run.job("never", runner=None, conclusion="skipped")
    run.rerun(keep=[kept])
    run.job("test", labels=("linux.g5.12xlarge.nvidia.gpu",), start=300, end=2100)
    github.run(days_ago=20).job("test", conclusion="failure", labels=("self-hosted", "rig"), start=0, end=3600)
    run_import()
    with Store(box.store) as store:
        report = msgspec.to_builtins(usage_report(store, Settings(), "runner"))
    figures = {row["name"]: (row["jobs"], row["gpu_hours"], row["wait_p50"]) for row in report["rows"]}
    assert figures == {
        "linux-mi300-8gpu": (1, 8 * 0.5, 60),
        "linux.g5.12xlarge.nvidia.gpu": (2, 4 * (0.25 + 0.5), 200),
        "ubuntu-latest": (1, 0, 0),
        "rig": (1, 0, 0),
    }
    assert report["total"]["flaky_gpu_hours"] == 1 and report["total"]["idle_share"] is None
    assert "1 imported job" in report["notes"][0]

    settings = Settings({"rig": RunnerConfig(gpus=2, gpu_hour_price=1.5)})
    with Store(box.store) as store:
        assert usage_report(store, settings, "project", days=10).total.gpu_hours == 7
        for change in (
            "imported_runners SET labels = NULL, waited = NULL, seconds = NULL",
            "imported_runs SET has_times = 0",
            "imports SET has_times = 0",
        ):
            store.database.execute(f"UPDATE {change}")
        untimed = usage_report(store, settings, "project")
        assert (untimed.total.jobs, untimed.total.gpu_hours) == (5, 0) and "'stoker import' again" in untimed.notes[0]
        run_import()
        total = usage_report(store, settings, "project").total
    assert (total.jobs, total.gpu_hours, total.cost) == pytest.approx((5, 9, 3))
