"""Plays the part of the scale sets' service towards `RunnerRecords`, with no runner behind it."""

import asyncio
import time

import msgspec
from msgspec.structs import replace

from stoker.config.scale_sets import ScaleSetConfig
from stoker.config.settings import Settings
from stoker.protocol.events import Finished
from stoker.protocol.github_runner import GitHubJob
from stoker.results.model import Measurement, ParsedReport
from stoker.server.scale_sets.records import RunnerRecords
from stoker.store.history.records import StepRecord

PASSED, FAILED = Finished("success"), Finished("failure")
LOST = Finished("failure", reason="GPU 0 fell off the bus", machine_fault=True)


def full(name="test", run_id=700, **changes):
    """Return a job as the runner knows it."""
    job = GitHubJob(
        repository="Acme/Kernels",
        run_id=run_id,
        name=name,
        file=".github/workflows/gpu.yml",
        event="push",
        run_number=run_id - 600,
        workflow="GPU tests",
        key=name.partition(" ")[0],
        ref="refs/heads/trunk",
        branch="trunk",
        default_branch="trunk",
        sha=f"{run_id:04}" * 10,
        actor="ada",
        author="Ada",
        commit_message=f"Change {run_id}",
        commit_time=1_700_000_000 + run_id,
    )
    return replace(job, **changes)


def partial(job):
    """Return the same job as a scale set's message knows it."""
    return GitHubJob(repository=job.repository, run_id=job.run_id, name=job.name, file=job.file, event=job.event)


def report(passed=(), failed=(), **seconds):
    parsed = ParsedReport(file="report.xml", format="junit", digest=repr((passed, failed, seconds)))
    for test in passed:
        parsed.add(test, "passed")
    for test in failed:
        parsed.add(test, "failed", message=f"AssertionError: {test} is wrong")
    parsed.measurements = [Measurement(name, value, "s", "lower") for name, value in seconds.items()]
    return parsed


class Runners:
    """The runners of one scale set, `gpu`, of the organisation Acme."""

    def __init__(self, store, settings=None, on_run_changed=lambda run: None):
        self.store = store
        self.settings = settings or Settings(scale_sets={"gpu": ScaleSetConfig(url="https://github.com/Acme")})
        self.records = RunnerRecords(store, self.settings, on_run_changed)

    def start(self, *found):
        """Start a runner, as its launch would record that, and give it what is found of its job."""
        job = self.records.new_job("gpu", "Acme")
        job.status, job.started_at = "in_progress", time.time()
        job.machine, job.hardware, job.gpus, job.boards = "rig-7", "NVIDIA H100", ("GPU-0",), ("board-0",)
        self.store.runs.save_job(job)
        self.store.logs.append(job, 0, b"Listening for Jobs\n")
        for each in found:
            self.records.attach(job, each)
        return job

    async def end(self, job, outcome=PASSED, reports=None, log=b"", environment=None, refused=False):
        path = self.store.home / "reports.msgpack"
        if reports:
            path.write_bytes(msgspec.msgpack.encode([reports]))
        if log:
            self.store.runs.save_step(StepRecord(job.id, 1, "Run the job", outcome.conclusion, outcome.conclusion))
            self.store.logs.append(job, 1, log)
        await self.records.finish(job, outcome, environment, path if reports else None, refused)
        return job

    def finish(self, job, *arguments, **keywords):
        return asyncio.run(self.end(job, *arguments, **keywords))

    def run(self, found, *arguments, **keywords):
        return self.finish(self.start(partial(found), found), *arguments, **keywords)
