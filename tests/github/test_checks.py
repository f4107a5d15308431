"""How runs are reported to GitHub: check runs from an App, and commit statuses with a plain token."""

from support.box import until
from support.github import Reply, refusal
from support.github_history import junit

JOBS = """
    build:
      steps:
        - run: await go
    test:
      needs: build
      steps:
        - uses: actions/checkout@v4
        - name: Test
          run: |
            cp report.txt junit.xml
            for n in $(seq 3); do echo "::warning file=./src/sum.cu,line=$n,col=2::slow $n"; done
            echo "::error file=src/sum.cu,line=3,endLine=5,col=1,title=Sum::wrong sum"
            echo "| kernel | ms |" >> $GITHUB_STEP_SUMMARY
            echo '``` @everyone <img src=x>'
            exit 1
    deploy:
      needs: test
      steps:
        - run: "true"
    slow:
      timeout-minutes: 0.002
      steps:
        - run: sleep 60
    elsewhere:
      runs-on: windows-latest
      steps:
        - run: "true"
"""


def test_each_job_has_a_check_with_its_annotations_tests_and_verdict(box, site):
    box.jobs(JOBS, "name: CI\non: push")
    box.write("report.txt", junit(test_sum=False, test_scan=True, test_sort=True))
    box.commit()
    with site.served(private=True, server='url = "https://ci.lab.example"'):
        site.push()
        until(lambda: site.results(site.head).get("CI / build (push)") == "in_progress", "the check to be running")
        box.mark("go")
        site.settle()
    assert site.results(site.head) == {
        "CI / build (push)": "success",
        "CI / test (push)": "failure",
        "CI / deploy (push)": "skipped",
        "CI / slow (push)": "timed_out",
        "CI / elsewhere (push)": "failure",
    }
    assert len(site.check_runs) == 5
    checks = site.checks(site.head)
    test, notes = checks["CI / test (push)"], site.annotations[checks["CI / test (push)"]["id"]]
    assert test["details_url"].startswith("https://ci.lab.example/jobs/")
    assert "1 failed, 2 passed" in test["output"]["title"]
    summary = test["output"]["summary"]
    assert "test_sum" in summary and "wrong sum" in summary and "**Verdict:**" in summary
    assert "The log says" in summary.partition("**Verdict:**")[2]
    assert "````\n" in summary, "a log that holds a fence stays inside a longer one"
    assert test["output"]["text"].strip() == "| kernel | ms |"
    assert len(notes) == 5
    assert {"path": "src/sum.cu", "start_line": 3, "end_line": 5, "title": "Sum"}.items() <= notes[0].items()
    assert "the machine's fault" in checks["CI / elsewhere (push)"]["output"]["title"]


def test_no_report_is_lost_or_duplicated_by_an_outage_a_lost_reply_or_a_crash(box, site):
    box.steps("".join(f"- run: seq -f ::warning::%g {n + 1} {n + 10}\n" for n in range(0, 70, 10)))
    box.commit()

    def lose_reply(handle_normally):
        handle_normally()
        return Reply(502, b"<html>Bad gateway</html>")

    with site.served() as server:
        site.is_down = True
        (run,) = site.push()
        assert server.wait(run)["conclusion"] == "success"
        until(lambda: any(report.problem for report in site.unsent()), "a report to be refused")
        (waiting,) = server.stoker("outbox", "--json").json["reports"]
        assert (waiting["state"], waiting["sha"]) == ("waiting", site.head)
        server.kill()
        site.is_down = False
        site.fault("POST .*/check-runs", lose_reply)
        site.fault("PATCH .*/check-runs/", lose_reply)
        server.start()
        until(lambda: server.stoker("outbox", "--retry") and not site.unsent(), "the reports to be sent")
    (check,) = site.check_runs
    messages = [note["message"] for note in site.annotations[check["id"]]]
    assert check["conclusion"] == "success"
    assert [message for message in messages if message.isdigit()] == list(map(str, range(1, 71)))


def test_a_report_that_github_refuses_still_ends_its_check(box, site):
    box.steps("- run: await go; exit 1")
    box.commit()
    with site.served() as server:
        site.push()
        until(lambda: list(site.results(site.head).values()) == ["in_progress"] and not site.unsent(), "the start")
        site.fault("PATCH .*/check-runs/", Reply(422, b'{"message": "Validation Failed"}'))
        box.mark("go")
        site.settle()
        assert [report["state"] for report in server.stoker("outbox", "--json").json["reports"]] == ["refused"]
    assert list(site.results(site.head).values()) == ["failure"]


def test_the_buttons_work_for_those_who_may_write(box, site):
    box.jobs(
        """
        good:
          steps: [run: mark good]
        bad:
          steps: [run: "mark bad $GITHUB_TRIGGERING_ACTOR; [ $GITHUB_RUN_ATTEMPT != 1 ]"]
        """,
        "name: CI\non: pull_request",
    )
    box.commit()
    with site.served():
        site.propose(1)
        site.settle()
        sha = site.tip(1)
        site.rerun(failed := site.checks(sha)["CI / bad"], "stranger")
        site.settle()
        assert "stranger may not write" in failed["output"]["summary"]
        assert sorted(box.marks) == ["bad colleague", "good"]
        site.rerun(failed, "acme")
        site.settle()
        assert (box.marks[2:], site.results(sha)) == (["bad acme"], {"CI / good": "success", "CI / bad": "success"})
        site.rerun_all(sha, "colleague")
        site.settle()
        assert sorted(box.marks[3:]) == ["bad colleague", "good"]

        (held,) = site.propose(2, by="stranger", fork=True)
        site.settle()
        assert site.results(site.tip(2)) == {"CI": "action_required"}
        site.press(site.checks(site.tip(2))["CI"], "Approve", "stranger")
        assert site.server.run(held)["status"] == "queued"
        site.press(site.checks(site.tip(2))["CI"], "Approve", "colleague")
        assert "takes no job of a fork" in site.server.wait(held)["jobs"][0]["reason"]


def test_a_plain_token_reports_commit_statuses_and_is_hidden_from_jobs(box, site):
    box.preloaded = None  # /proc does not show a fork's variables
    box.jobs(
        """
        good:
          name: good \U0001f680
          steps: [run: 'mark "[${{ github.token }}$LAB_TOKEN]"; ! grep -qs LAB_TOKEN /proc/$PPID/environ']
        bad:
          steps: [run: exit 1]
        """,
        "name: CI\non: push",
    )
    box.commit()
    with site.served("token", private=True, server='inherit = ["*"]'):
        site.fault("POST .*/statuses/", refusal(403, "You have exceeded a secondary rate limit", retry_after="1"))
        site.push()
        site.settle()
    assert site.results(site.head) == {"CI / good (push)": "success", "CI / bad (push)": "failure"}
    assert (box.marks, site.check_runs) == (["[]"], [])


def test_a_shards_check_is_told_at_the_end_of_the_run_of_a_test_that_no_shard_has(box, site):
    box.steps(
        "- run: cp TOP/${{ matrix.shard }}.xml junit.xml".replace("TOP", str(box.top)),
        job="strategy: {max-parallel: 1, matrix: {shard: [0, 1]}}",
        head="name: CI\non: push",
    )
    box.commit()
    box.write("1.xml", junit(test_sort=True), box.top)
    with site.served():
        for report in (junit(test_sum=True, test_scan=True), junit(test_sum=True)):
            box.write("0.xml", report, box.top)
            box.commit()
            site.push()
            site.settle()
    check = site.checks(site.head)["CI / a (0) (push)"]
    (note,) = site.annotations[check["id"]]
    assert (check["conclusion"], "lost 1 test" in note["message"]) == ("success", True)
