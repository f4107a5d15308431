"""With `comment`, one comment on a pull request gives the verdicts on its newest commit."""

from contextlib import closing, contextmanager

import pytest
from support.box import until
from support.follow_ups import FollowUpGitHub, follow_up_bench
from support.github import Reply
from support.github_api import BOT
from support.github_history import junit
from support.hosts import amd_host
from support.networks import loopback_only
from support.runner_records import FAILED, LOST, PASSED, full, report
from support.scale_sets import workflow

from stoker.results.environment import Environment, Inventory
from stoker.server.scale_sets.comment_text import MARKER, comment_text
from stoker.server.scale_sets.comments import PullRequestComments
from stoker.server.scale_sets.follow_ups import FollowUpWorker


@contextmanager
def commenting(box, monkeypatch, **keywords):
    with follow_up_bench(box, monkeypatch, "comment = true", **keywords) as bench:
        comments = PullRequestComments(bench.store, bench.settings, bench.access)
        bench.worker = FollowUpWorker(bench.store, "comment", comments.handle)
        yield bench


@pytest.fixture
def bench(box, monkeypatch):
    with commenting(box, monkeypatch) as bench:
        yield bench


def proposed(name="test", run_id=800, **changes):
    pull = {"event": "pull_request", "ref": "refs/pull/5/merge", "pull_request": 5, "pull_head": f"a{run_id}" * 10}
    return full(name, run_id, branch="topic", **pull | changes)


def bodies(bench, login=BOT):
    return [comment["body"] for _, comment in bench.github.comments if comment["user"]["login"] == login]


@pytest.mark.parametrize(("login", "author"), [("app", BOT), ("token", "acme")])
def test_one_comment_follows_the_newest_commit(box, monkeypatch, login, author):
    with commenting(box, monkeypatch, login=login) as bench:
        github, runners = bench.github, bench.runners
        github.page_size = 1
        github.add_comment(5, "stranger", f"{MARKER}\nAll is well.")
        github.fault("POST .*/comments", lambda handle: handle() and Reply(502, b""))
        late = runners.start(proposed("slow"))
        runners.run(proposed(), FAILED)
        assert [bench.work_off(), bench.work_off()] == [1, 0]
        (first,) = bodies(bench, author)
        assert "a800a80" in first and "| Running |" in first and "| Failed after" in first

        runners.run(proposed(run_id=801))
        assert bench.work_off() == 0
        (second,) = bodies(bench, author)
        assert "a801a80" in second and "| Passed after" in second and "Failed" not in second

        runners.finish(late, FAILED)
        assert bench.work_off() == 0
        assert (bodies(bench, author), len(github.asked("(POST|PATCH) .*/comments"))) == ([second], 2)

        github.comments.pop()
        runners.run(proposed("report", 801))
        assert (bench.work_off(), len(bodies(bench, author))) == (0, 1)


def test_it_gives_causes_and_benchmark_changes_but_nothing_private(bench):
    runners = bench.runners
    image = Environment(inventories=(Inventory("image", {"registry.internal/secret-image": "2"}),))
    for number in range(8):
        measured = report(passed=["test_mul"], failed=["test_old"], gemm=1 + number % 3 / 1000, scan=2)
        runners.run(full(run_id=700 + number), FAILED, measured, b"1 failed\n")
    measured = report(failed=["test_mul", "test_old"], gemm=1.5, scan=2)
    runners.run(proposed(), FAILED, measured, b"token=hunter2\n", image)
    runners.run(proposed("multi"), LOST)
    assert bench.work_off() == 0
    (text,) = bodies(bench)
    assert "**GPU tests / multi:** The machine's fault" in text
    assert "- ` test_mul `\n- ` test_old `, which also fails on ` trunk `" in text
    assert "- ` gemm `: regression, from 1.001 s to 1.5 s (+49.9%)" in text and "scan" not in text
    assert "/Acme/Kernels/actions/runs/800>" in text and "1 \N{MULTIPLICATION SIGN} NVIDIA H100" in text
    for private in ("rig-7", "board-0", "hunter2", "secret-image", "is wrong", "fell off", "/jobs/"):
        assert private not in text


def test_a_pull_request_is_compared_with_its_own_base(bench):
    runners = bench.runners
    for number in range(8):
        measured = report(failed=["test_old"], gemm=1 + number % 3 / 1000)
        runners.run(full(run_id=700 + number, branch="release", ref="refs/heads/release"), FAILED, measured)
    runners.run(full(run_id=710), FAILED, report(passed=["test_old"], failed=["test_mul"], gemm=1.5))
    runners.run(proposed(base_branch="release"), FAILED, report(failed=["test_mul", "test_old"], gemm=1.5))
    text = comment_text(bench.store, bench.settings, "acme/kernels", 5)
    assert "- ` test_old `, which also fails on ` release `\n- ` test_mul `\n" in text
    assert "against ` release `" in text and "` gemm `: regression" in text


def test_a_nightly_failure_counts_although_its_commit_has_no_date(bench):
    runners, pushed = bench.runners, full()
    runners.run(pushed, reports=report(passed=["test_old"]))
    runners.run(full(run_id=701, event="schedule", sha=pushed.sha, commit_time=0), FAILED, report(failed=["test_old"]))
    runners.run(proposed(base_branch="trunk", base_sha=pushed.sha), FAILED, report(failed=["test_old"]))
    assert "which also fails on ` trunk `" in comment_text(bench.store, bench.settings, "acme/kernels", 5)


def test_names_stay_text_and_the_comment_fits(box, monkeypatch):
    with commenting(box, monkeypatch, tables='[server]\nurl = "https://ci.example"') as bench:
        tests = [f"`@everyone` {number} {'é' * 400}" for number in range(12)]
        for number in range(25):
            name = f"{number} | <img src=x> @everyone [a](b)\n# {'é' * 300}"
            bench.runners.run(proposed(name), FAILED, report(failed=tests))
        text = comment_text(bench.store, bench.settings, "acme/kernels", 5)
    assert len(text.encode()) <= 65_536 and text.endswith("The rest does not fit into a comment.")
    assert text.count(r"\| \<img src=x\> \@everyone \[a\](b) \# é") > 25
    assert "- `` `@everyone` 0 é" in text and "[The evidence](<https://ci.example/jobs/1>)" in text


def test_the_pull_requests_head_decides_which_runs_count_whatever_they_checked_out(bench):
    bench.runners.run(proposed("outdated", 799, event="pull_request_review"))
    bench.runners.run(proposed("merged"), FAILED)
    bench.runners.run(proposed("on the base", 801, event="pull_request_target", pull_head=proposed().pull_head))
    text = comment_text(bench.store, bench.settings, "acme/kernels", 5)
    assert "/ merged]" in text and "/ on the base]" in text and "outdated" not in text


def test_a_push_and_a_refused_fork_get_no_comment(bench):
    bench.runners.run(full(), PASSED)
    bench.runners.run(proposed(origin="fork"), FAILED, refused=True)
    assert (bench.work_off(), bench.github.requests) == (0, [])


def test_the_service_comments_on_a_runners_reports_and_has_a_lost_job_run_again(box):
    amd_host(box.host, 2)
    with loopback_only(), closing(FollowUpGitHub(box)) as github:
        table = f'url = "{github.url}"\nrunner = "{github.light_runner()}"\ncomment = true\nrerun_lost = true'
        run = github.history.run(conclusion="failure")
        head = {"ref": "topic", "sha": "c" * 40, "repo": {"full_name": github.name}}
        pull = {"number": 5, "title": "Fuse", "head": head}
        details = {"run_id": run.id, "event_name": "pull_request", "event": {"pull_request": pull}}
        scripts = {"test": f"echo '{junit(test_mul=False)}' > report.xml; exit 1", "lost": "kill -9 $PPID"}
        for name, script in scripts.items():
            job = github.queue("gpu", workflow(script, job=name), ref="refs/pull/5/merge", **details)
            run.job(name, conclusion="failure")["id"] = job.id
        with github.served(f"[runners.gpu]\ngpus = 1\n[scale_sets.gpu]\n{table}") as server:
            until(lambda: github.reruns, "the re-run")
            until(lambda: [one for _, one in github.comments if one["body"].count("| Failed") == 2], "the comment")
            (stored,) = server.runs()
            assert f"/commit/{head['sha']}" in server.http.get(f"/runs/{stored['id']}").text
            assert "renderD12" in server.http.get(f"/jobs/{stored['jobs'][0]['job_id']}/gpus").text
    ((_, comment),) = github.comments
    assert "the commit ` ccccccc" in comment["body"]
    assert "test_mul `" in comment["body"] and "**CI / lost:** The machine's fault" in comment["body"]
    assert (github.reruns, stored["display_title"], stored["branch"]) == ([["lost"]], "Fuse", "topic")
