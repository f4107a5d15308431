"""`stoker bisect`, on real commits, with a stand-in machine where GPUs matter."""

import shlex
import signal

from support import hosts
from support.box import until

CHECKOUT = "- uses: actions/checkout@v4"
JUNIT = (
    '<testsuite><testcase classname="k" name="gemm">%s</testcase>'
    '<testcase classname="k" name="old"><failure/></testcase></testsuite>'
)


def make_commits(box, count, **files):
    """Make commits 0 to `count`. Each keyword is a file, with a function from a commit's number to its text."""
    commits = []
    for number in range(count + 1):
        for name, text in files.items():
            box.write(name, str(text(number)))
        commits.append(box.commit(f"change {number}"))
    return commits


def bisect(box, commits, *flags, status=0):
    return box.stoker(
        "bisect", "--good", commits[0], "--bad", commits[-1], "--job", "a", "--json", *flags, status=status
    )


def test_a_broken_commit_is_found_on_several_gpus_past_commits_that_do_not_build(box):
    hosts.amd_host(box.host, 3)
    box.write("stoker.toml", "[health]\ncanary = false")
    box.steps(
        f"""
        {CHECKOUT}
        - {{name: Build, run: sh build}}
        - {{uses: actions/cache@v4, with: {{path: build, key: "${{{{ github.sha }}}}"}}}}
        - {{name: Test, run: sh test}}
        """,
        "runs-on: gpu-1",
        head="on: push\nconcurrency: {group: ci, cancel-in-progress: true}",
    )
    commits = make_commits(box, 12, build=lambda n: f"exit {int(5 <= n <= 7)}", test=lambda n: f"exit {int(n >= 10)}")
    box.write("test", "an edit that must stay")
    box.write("untracked", "so must this")
    before = box.git("status", "--porcelain=v2", "--branch"), box.git("reflog")

    done = bisect(box, commits)

    found = done.json
    assert (found["verdict"], found["commit"], found["candidates"]) == ("commit", commits[10], [commits[10]])
    assert found["confidence"] > 0.99 and found["tries"] < 25
    assert "(\"change 10\") broke the job 'a'" in done.err and "candidates left" in done.err
    first_bad, first_good = (next(one for one in found["runs"] if one["commit"] == commits[end]) for end in (-1, 0))
    assert first_bad["gpus"] == first_good["gpus"]
    assert len({tuple(one["gpus"]) for one in found["runs"] if one["gpus"]}) > 1
    assert {commits.index(one["commit"]) for one in found["runs"] if one["outcome"] == "no_result"} <= {5, 6, 7}
    assert (box.git("status", "--porcelain=v2", "--branch"), box.git("reflog")) == before
    assert not list(box.store.glob("caches/*")) and not box.leftovers()
    assert box.stoker("runs", "--json").json["runs"] == []
    assert "is a try of a bisection" in box.stoker("rerun", found["runs"][0]["run"], status=2).err


def test_a_test_is_followed_in_a_job_that_always_fails_and_the_build_runs_once_for_each_commit(box):
    box.jobs(f"""
        build:
          steps:
            {CHECKOUT}
            - run: mark $GITHUB_SHA
            - {{uses: actions/upload-artifact@v4, with: {{name: built, path: result}}}}
        a:
          needs: build
          steps:
            - {{uses: actions/download-artifact@v4, with: {{name: built}}}}
            - run: printf '{JUNIT}' "$(cat result)" > junit.xml; exit 1
    """)
    commits = make_commits(box, 4, result=lambda n: "<failure/>" * (n >= 2))

    stopped = bisect(box, commits, "--test", "gemm", "--max-tries", 3, status=1).json
    assert (stopped["verdict"], stopped["commit"], stopped["tries"]) == ("unsure", None, 3)
    box.clear_marks()
    found = bisect(box, commits, "--test", "gemm").json

    assert (found["id"], found["commit"], found["runs"][:3]) == (stopped["id"], commits[2], stopped["runs"])
    assert len(box.marks) == len(set(box.marks)) < found["tries"] - 3
    assert "did you mean" in bisect(box, commits, "--test", "k.gemn", status=2).err


def test_a_culprit_among_commits_that_do_not_build_gives_the_candidates_and_an_interrupt_loses_nothing(box):
    box.steps(f"{CHECKOUT}\n- {{name: Build, run: sh build}}\n- {{name: Test, run: mark $GITHUB_SHA; sh test}}")
    wait = "await go; "
    commits = make_commits(
        box, 2, build=lambda n: f"exit {int(n == 1)}", test=lambda n: f"{wait * (n == 0)}exit {int(n == 2)}"
    )
    started = box.start("bisect", "--good", commits[0], "--job", "a", "--json")
    until(lambda: commits[0] in box.marks)
    started.process.send_signal(signal.SIGINT)
    assert [one["outcome"] for one in started.finish(130).json["runs"]] == ["failed", "cancelled"]
    box.mark("go")

    found = bisect(box, commits, status=1).json

    assert (found["id"], found["verdict"], found["commit"]) == (1, "unsure", None)
    assert set(found["candidates"]) == set(commits[1:]) and "the step 'Build'" in found["sentence"]


def test_wrong_arguments_are_refused_before_any_try(box):
    box.steps("- run: mark ran", "environment: live")
    first, second = box.commit(), box.commit()
    for flags, message in (
        (["--good", first], "could deploy an old commit"),
        (["--good", second, "--bad", first, "--allow-environment"], "must be the earlier one"),
        (["--good", "HEAD", "--allow-environment"], "are both"),
        (["--good", "--all"], "--good: there is no branch, tag or commit '--all'"),
        (["--good", first, "--bad", "nowhere"], "--bad: there is no"),
        (["--good", first, "--test", "t", "--benchmark", "b"], "cannot be combined"),
    ):
        assert message in box.stoker("bisect", "--job", "a", *flags, status=2).err
    assert not box.marks


def test_a_branch_from_before_the_good_commit_is_searched_only_if_its_merge_is_at_fault(box):
    box.steps(f"{CHECKOUT}\n- run: test ! -e old-bug -a ! -e new-bug")
    healthy = box.commit()
    box.write("old-bug")
    unfixed = box.commit()
    (box.repo / "old-bug").unlink()
    good = box.commit("fix")

    def merge(start, *files):
        box.git("checkout", "-q", "--detach", start)
        commits = [box.write(name) and box.commit(name) for name in files]
        box.git("checkout", "-q", "main")
        box.git("merge", "-q", "--no-edit", commits[-1])
        return commits

    merge(unfixed, "docs")
    culprit = merge(healthy, "new-bug", "more")[0]

    assert bisect(box, [good, "main"]).json["commit"] == culprit


def test_the_suggested_command_repeats_the_runs_setting_and_its_verdict_holds_for_the_whole_streak(box):
    cache = "{uses: actions/cache%s@v4, with: {path: status, key: '${{ github.sha }}'}}"
    commits = []
    for number in range(6):
        box.write("status", str(int(number >= 4)))
        box.write("builds", str(int(number == 1)))
        box.jobs(f"""
            build:
              steps: [{{uses: actions/checkout@v4}}, {cache % "/save"}]
            a:
              needs: build
              steps:
                {CHECKOUT}
                - run: rm status; exit $(cat builds)
                - {cache % "/restore"}
                - run: 'test $MODE$(cat status || echo 1) != full1 # edit {int(number >= 3)}'
        """)
        commits.append(box.commit())
        if number in (0, 5):
            result = box.run("--env", "MODE=full", status=int(number == 5))
    command = result.json["runs"][0]["jobs"][1]["likely_cause"]["command"]
    (box.repo / "src").mkdir()

    found = box.stoker(*shlex.split(command)[1:], "--json", cwd=box.repo / "src").json

    assert found["commit"] == commits[4] and len(list(box.store.glob("caches/*"))) == 2
    box.commit()
    later = box.run("--env", "MODE=full", status=1).json["runs"][0]["jobs"][1]["likely_cause"]
    assert (later["bisection"], later["command"]) == (found["id"], "")


def test_a_benchmark_may_change_its_unit_of_time_and_needs_a_single_leg(box):
    box.steps(
        f"{CHECKOUT}\n- run: (echo benchmark,value,unit; cat row) > results.csv", "strategy: {matrix: {n: [1, 2]}}"
    )
    commits = make_commits(box, 3, row=["gemm,1,ms", "gemm,1000,us", "gemm,1000,us", "gemm,1100,us"].__getitem__)
    assert "pick one leg with --matrix" in bisect(box, commits, "--benchmark", "gemm", status=2).err
    found = bisect(box, commits, "--benchmark", "gem", "--matrix", "n=2").json
    assert found["commit"] == commits[3] and "+10.0%" in found["sentence"]


def test_a_gpu_that_crashes_the_tests_before_their_report_is_not_taken_for_the_environment(box):
    hosts.amd_host(box.host, 2)
    box.write("stoker.toml", "[health]\ncanary = false")
    report = "(echo test,outcome; cat row) > results.csv"
    box.steps(f"{CHECKOUT}\n- run: test $STOKER_GPUS != renderD128; {report}", "runs-on: gpu-1")
    commits = make_commits(box, 1, row=["gemm,passed", "gemm,failed"].__getitem__)
    assert bisect(box, commits, "--test", "gemm", "--parallel", 1).json["commit"] == commits[1]
