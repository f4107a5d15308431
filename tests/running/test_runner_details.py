"""Edge cases in which GitHub's runner has a definite behaviour."""

import signal

from support.hosts import amd_host


def test_half_a_line_on_one_output_hides_nothing_on_the_other(box):
    box.steps("""
        - run: printf 'fetching...' >&2; echo ::add-mask::hunter$((1 + 1)); echo hunter$((1 + 1)) >&2
        - {env: {S: '${{ secrets.S }}'}, run: 'printf ${S:0:5}; echo noise >&2; echo ${S:5}'}
    """)
    text = box.run("--secret", "S=alphabravo").text
    assert "fetching...***" in text
    assert "hunter2" not in text
    assert "bravo" not in text


def test_the_shell_is_found_through_github_path_and_not_through_env(box):
    box.steps("""
        - {env: {PATH: /nowhere}, run: echo found}
        - run: |
            mkdir own; printf '#!/bin/sh\\nmark own shell\\n' > own/bash; chmod +x own/bash
            echo PATH=$PWD/own:$PATH >> $GITHUB_ENV
        - run: mark real shell; echo $PWD/own >> $GITHUB_PATH
        - run: mark never
    """)
    box.run()
    assert box.marks == ["real shell", "own shell"]


def test_command_files_and_the_event_file(box):
    box.steps("""
        - run: echo A=1 >> ${{ github.env }}; cp $GITHUB_EVENT_PATH $RUNNER_TEMP/event.json
        - run: mark $A; rm -r $RUNNER_TEMP/_github_workflow
        - run: grep -q refs/heads/main $GITHUB_EVENT_PATH
    """)
    box.run()
    assert box.marks == ["1"]


def test_the_job_context_names_the_file_that_defines_the_job(box):
    step = "- run: mark ${{ job.workflow_repository }} ${{ job.workflow_ref }} ${{ job.workflow_sha }}"
    called = box.steps(step, head="on: workflow_call", name="c.yml")
    folder = box.remote("acme/shared", {".github/workflows/c.yml": called.read_text()})
    box.jobs("a: \n  uses: acme/shared/.github/workflows/c.yml@main")
    box.run()
    sha = box.git("rev-parse", "HEAD", folder=folder)
    assert box.marks == [f"acme/shared acme/shared/.github/workflows/c.yml@main {sha}"]


def composite(box, *steps):
    lines = "".join(f"\n  - {{shell: sh, if: '{condition}', run: '{script}'}}" for condition, script in steps)
    box.write("x/action.yml", f"runs:\n  using: composite\n  steps:{lines}")


def test_a_composite_has_its_callers_name_and_its_own_status(box):
    composite(box, ("success()", "exit 1"), ("failure()", "mark $GITHUB_ACTION ${{ github.action_status }}"))
    box.steps("- uses: actions/checkout@v4\n- {id: me, uses: ./x}")
    box.run(status=1)
    assert box.marks == ["me failure"]


def cancel_when_waiting(box):
    run = box.start("run")
    box.marked("waiting")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)


def test_a_composite_that_begins_after_a_cancel_runs_its_plain_steps(box):
    composite(box, ("cancelled()", "mark cancelled"), ("!cancelled()", "mark never"), ("success()", "mark plain"))
    box.steps("- uses: actions/checkout@v4\n- run: mark waiting; await never\n- {if: always(), uses: ./x}")
    cancel_when_waiting(box)
    assert box.marks == ["waiting", "cancelled", "plain"]


def test_a_cancel_stops_the_plain_step_of_a_composite_that_always_runs(box):
    composite(box, ("success()", "mark waiting; await never"), ("success()", "mark never"), ("always()", "mark last"))
    box.steps("- uses: actions/checkout@v4\n- {if: always(), uses: ./x}")
    cancel_when_waiting(box)
    assert box.marks == ["waiting", "last"]


def test_a_gpu_that_the_job_lacks_is_warned_of_once(box):
    amd_host(box.host, 2)
    box.steps("- run: 'true'\n- run: 'true'", job="runs-on: gpu-1\nenv: {ROCR_VISIBLE_DEVICES: 7}")
    box.run()
    (job,) = box.stoker("show", "--json").json["jobs"]
    assert sum("ROCR_VISIBLE_DEVICES" in annotation["message"] for annotation in job["annotations"]) == 1


def test_an_unquoted_python_version(python_box):
    python_box.steps("- {uses: actions/setup-python@v5, with: {python-version: 3.10}}")
    assert "write '3.10' in quotes" in python_box.run(status=1).text


def test_the_worker_logs_its_transitions_only_when_asked(box):
    box.steps("- {name: 'Use ${{ secrets.WORD }}', run: 'true'}")
    assert "stoker.worker" not in box.run("--secret", "WORD=hush-hush").text
    box.env["STOKER_LOG"] = "debug"
    text = box.run("--secret", "WORD=hush-hush").text
    transitions = [
        "set up in",
        "started HostExecutor",
        "step 1 started: Use ***",
        "step 1 ended",
        "stopping HostExecutor",
    ]
    positions = [text.index(transition) for transition in transitions]
    assert positions == sorted(positions)
    assert "hush-hush" not in text
