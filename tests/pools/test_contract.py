"""The contract that every kind of pool must fulfil. A new kind adds a fixture in conftest.py, and joins KINDS."""

import signal

import pytest
from support.box import until
from support.pools import numbers

KINDS = ["local", "ssh", "vast", "slurm", "kubernetes"]


@pytest.fixture(params=KINDS)
def pool(request):
    rig = request.getfixturevalue(f"{request.param}_pool")
    rig.configure()
    return rig


def test_source_outputs_artifacts_caches_reports_and_logs_travel_and_secrets_do_not(pool):
    box = pool.box
    box.jobs("""
        build:
          runs-on: gpu
          outputs: {sum: '${{ steps.make.outputs.sum }}'}
          steps:
            - uses: actions/checkout@v4
            - id: make
              run: |
                mark "$(cat draft) on $STOKER_GPUS"
                head -c 3000000 /dev/urandom > blob
                echo "sum=$(md5sum blob)" >> $GITHUB_OUTPUT
                echo kept > ~/cached
                echo "the key is ${{ secrets.KEY }}"
                seq -f 'line %.0f' 50000
                echo '<testsuite><testcase name="z" time="9"/></testsuite>' > times.xml
                setsid sleep 300 >/dev/null 2>&1 & remember $!
            - {uses: actions/upload-artifact@v4, with: {name: blob, path: blob}}
            - {uses: actions/cache/save@v4, with: {key: k, path: ~/cached}}
        test:
          runs-on: gpu
          needs: build
          steps:
            - {uses: actions/download-artifact@v4, with: {name: blob}}
            - {uses: actions/cache/restore@v4, with: {key: k, path: ~/cached}}
            - run: |
                echo '${{ needs.build.outputs.sum }}' | md5sum -c
                mark "$(cat ~/cached)" $(stoker split --index 0 --total 3 x y z)
                echo '<testsuite><testcase classname="k" name="gemm"><failure/></testcase></testsuite>' > junit.xml
                exit 7
    """)
    box.commit()
    box.write("draft", "uncommitted")
    result = box.run("--secret", "KEY=hush-hush", status=1)
    assert result.jobs == {"build": "success", "test": "failure"}
    assert box.marks == ["uncommitted on renderD128", "kept z"]
    log = box.stoker("logs", "--job", "build").out
    assert numbers(log) == list(range(1, 50001))
    assert "the key is ***" in log
    assert "hush-hush" not in log + result.text
    assert "gemm" in box.stoker("tests", "--json", status=None).out
    assert box.stoker("show").out.count("; Python 3.") == 2
    assert box.leftovers() == []
    pool.becomes_clean()


def test_a_cancelled_job_runs_its_clean_up_steps_and_leaves_nothing(pool):
    box = pool.box
    box.steps("- run: remember $$; mark began; await never\n- {if: always(), run: mark tidied}", "runs-on: gpu")
    run = box.start("run", "--json")
    box.marked("began")
    run.process.send_signal(signal.SIGINT)
    assert run.finish(130).jobs == {"a": "cancelled"}
    assert (box.marks, box.leftovers()) == (["began", "tidied"], [])
    pool.becomes_clean()


def test_no_step_runs_on_a_gpu_that_fails_its_check(pool):
    pool.configure("[health]\ncommand = '[ $STOKER_GPUS != renderD128 ]'")
    pool.box.steps("- run: mark $STOKER_GPUS", "runs-on: gpu")
    assert "renderD128 failed its check" in pool.box.run().text
    assert pool.box.marks == ["renderD129"]


def test_a_lost_job_starts_over_unless_it_may_have_acted_outside(pool):
    box = pool.box
    box.let_steps_kill()
    box.command(
        "crash-once", f"mark $1; mkdir {box.top}/$1 2>/dev/null || exit 0; kill-from-outside KILL $2; sleep 300"
    )
    box.jobs("""
        plain:
          runs-on: gpu
          steps: [{run: crash-once plain $PPID}]
        deploy:
          runs-on: gpu
          environment: production
          steps: [{run: crash-once deploy $PPID}]
        elsewhere:
          runs-on: windows-latest
          steps: [{run: mark windows}]
    """)
    pool_flags = ["--on", "lab"] if pool.table else []
    result = box.run(*pool_flags, status=3)
    assert result.jobs == {"plain": "success", "deploy": "failure", "elsewhere": "failure"}
    assert sorted(box.marks) == ["deploy", "plain", "plain"]
    assert "it was lost" in result.text
    assert "asks for Windows" in result.text
    pool.becomes_clean()


def test_a_job_is_cleaned_up_when_its_engine_is_gone_for_good(pool):
    pool.configure(patience=5)
    pool.box.steps("- run: remember $$; mark began; await never", "runs-on: gpu")
    run = pool.box.start("run")
    pool.box.marked("began")
    run.process.kill()
    pool.becomes_clean()
    assert pool.box.marks == ["began"]


def test_a_job_survives_its_servers_death_and_each_event_arrives_once(pool):
    box = pool.box
    box.steps(
        """
        - run: seq -f 'line %.0f' 1 3000; mark began; await go; seq -f 'line %.0f' 3001 6000; date > report
        - run: mark alone
        - {uses: actions/upload-artifact@v4, with: {path: report}}
        - run: seq -f 'line %.0f' 6001 9000
        """,
        "runs-on: gpu",
    )
    with pool.server() as server:
        (run,) = server.push()
        box.marked("began")
        server.kill()
        box.mark("go")
        box.marked("alone")
        server.start()
        assert server.wait(run)["conclusion"] == "success"
        assert box.marks == ["began", "go", "alone"]
        assert numbers(server.stoker("logs", run).out) == list(range(1, 9001))
        assert len(server.stoker("artifacts", run, "--json").json["artifacts"]) == 1
        until(lambda: not pool.remains(), "the pool to be clean")


def test_a_bisection_finds_the_commit_and_sends_the_good_one_to_where_the_bad_one_ran(pool):
    box, commits = pool.box, []
    box.steps("- uses: actions/checkout@v4\n- run: exit $(cat status)", "runs-on: gpu")
    for status in "01":
        box.write("status", status)
        commits.append(box.commit())
    found = box.stoker("bisect", "--good", commits[0], "--job", "a", "--json").json
    assert (found["verdict"], found["commit"]) == ("commit", commits[1])
    bad, good = (next(one for one in found["runs"] if one["commit"] == commit) for commit in reversed(commits))
    assert (good["machine"], good["gpus"]) == (bad["machine"], bad["gpus"])
    pool.becomes_clean()
