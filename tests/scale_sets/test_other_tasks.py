"""What the service's other tasks make of a run on GitHub's runners."""

import asyncio

from support.box import PATIENCE
from support.follow_ups import follow_up_bench
from support.runner_records import FAILED, Runners, full

from stoker.server.background import auto_quarantine
from stoker.server.background.auto_bisection import AutoBisection
from stoker.server.github.integration import GitHubIntegration
from stoker.store.service.outbox import Outbox
from stoker.verdicts.failures.findings import FailureCause


def test_it_gets_no_checks_even_in_a_repository_that_the_service_runs_too(box, monkeypatch):
    with follow_up_bench(box, monkeypatch, "", tables='[repos."acme/kernels"]') as bench:
        github = GitHubIntegration(bench.access, bench.store, bench.settings, None, "")
        github.job_changed(Runners(bench.store, bench.settings, github.run_changed).run(full(), FAILED))
        assert Outbox(bench.store.database).unsent() == []


def test_a_new_failure_of_the_default_branch_is_not_bisected(box, monkeypatch):
    async def play(store, settings):
        bisection = AutoBisection(store, settings)
        runs = store.runs.select("1 ORDER BY id")

        async def follow():
            for run in runs:
                yield run

        monkeypatch.setattr(bisection._finished_runs, "follow", follow)
        await bisection.find_questions()

    with follow_up_bench(box, monkeypatch, "", tables="[verdicts]\nbisect_hours = 1") as bench:
        bench.runners.run(full(run_id=700))
        bench.runners.run(full(run_id=701), FAILED, log=b"failed\n")
        asyncio.run(play(bench.store, bench.settings))
        assert bench.store.bisections.of_project("acme/kernels") == []


def test_a_failed_job_quarantines_its_gpu_only_once_although_its_run_ends_again(box, monkeypatch):
    quarantined = []

    def blame_the_gpu(store, project, job_ids):
        return {job: FailureCause("board", store.runs.find_job(job).name, "rig-7", ("board-0",)) for job in job_ids}

    async def note(settings, home, machine, boards, reason):
        quarantined.append(reason)
        return []

    async def play(store, settings):
        quarantine = auto_quarantine.AutoQuarantine(store.home, settings)
        runners, task = Runners(store, settings, quarantine.run_changed), asyncio.create_task(quarantine.run())
        for name in ("first", "second"):
            await runners.end(runners.start(full(name)), FAILED)
            async with asyncio.timeout(PATIENCE):
                while name not in quarantined:
                    await asyncio.sleep(0.01)
        task.cancel()

    monkeypatch.setattr(auto_quarantine, "likely_causes", blame_the_gpu)
    monkeypatch.setattr(auto_quarantine, "quarantine_on_machine", note)
    with follow_up_bench(box, monkeypatch, "", tables="[verdicts]\nquarantine = true") as bench:
        asyncio.run(play(bench.store, bench.settings))
    assert quarantined == ["first", "second"]
