"""Shells, environments, conditions and time limits of steps."""

import json

import pytest


def test_shell_flags(box):
    cases = {
        "default-pipe": ({"run": "false | true"}, "success"),
        "default": ({"run": "false; true"}, "failure"),
        "bash": ({"shell": "bash", "run": "false | true"}, "failure"),
        "sh": ({"shell": "sh", "run": "false; true"}, "failure"),
        "no-flags": ({"shell": "bash {0}", "run": "false; true"}, "success"),
        "own-flags": ({"shell": "bash --noprofile -euo pipefail {0}", "run": "echo $UNSET_HERE"}, "failure"),
        "own-program": ({"shell": "python3 {0}", "run": "import sys; sys.exit(0)"}, "success"),
        "python": ({"shell": "python", "run": "assert __file__.endswith('.py')"}, "success"),
    }
    box.jobs("".join(f"{name}:\n  steps: [{json.dumps(step)}]\n" for name, (step, _) in cases.items()))
    assert box.run(status=1).jobs == {name: conclusion for name, (_, conclusion) in cases.items()}


def test_missing_shell_and_folder_are_named(box):
    box.steps("""
        - {run: x, shell: 'no-such-shell {0}', continue-on-error: true}
        - {run: x, working-directory: nowhere}
    """)
    text = box.run(status=1).text
    assert "cannot find the shell 'no-such-shell'" in text
    assert "nowhere: No such file" in text


def test_environment_precedence(box):
    box.env |= {"HOST": "host", "A": "host"}
    box.steps(
        """
        - run: printf 'C=file\\nD=file\\nGITHUB_JOB=file\\n' >> $GITHUB_ENV
        - run: mark $HOST $FLAG $A $B $C $D $GITHUB_JOB $CI ${{ env.C }} "[${{ env.HOST }}${{ env.c }}]"
          env: {D: step}
        """,
        job="env: {B: job, C: job}",
        head="on: push\nenv: {A: workflow, B: workflow}",
    )
    box.run("--env", "FLAG=flag", "--env", "A=flag")
    assert box.marks == ["host flag workflow job file step a true file []"]


def test_working_directory_replaces_the_default(box):
    box.steps(
        """
        - {run: mkdir -p one two, working-directory: .}
        - run: mark ${PWD#$GITHUB_WORKSPACE}
        - {run: 'mark ${PWD#$GITHUB_WORKSPACE}', working-directory: two}
        """,
        job="defaults: {run: {working-directory: one}}",
    )
    box.run()
    assert box.marks == ["/one", "/two"]


def test_conditions_after_a_failure(box):
    box.steps("""
        - {id: soft, run: exit 3, continue-on-error: true}
        - run: mark ${{ steps.soft.outcome }} ${{ steps.soft.conclusion }} ${{ job.status }}
        - run: exit 1
        - {id: plain, run: mark plain, if: 1 == 1}
        - {run: mark cancelled, if: cancelled()}
        - {run: 'mark failure ${{ steps.plain.outcome }} ${{ job.status }}', if: failure()}
        - {run: mark not-cancelled, if: '!cancelled()'}
        - {run: mark own-env, if: "always() && env.X == 'y'", env: {X: y}}
    """)
    box.run(status=1)
    assert box.marks == ["failure success success", "failure skipped failure", "not-cancelled", "own-env"]


def test_error_in_env_ignores_continue_on_error(box):
    box.steps("""
        - {run: mark ran, if: false, continue-on-error: true, env: {X: "${{ fromJSON('{') }}"}}
    """)
    assert "w.yml:6:" in box.run(status=1).text
    assert box.marks == []


def test_step_timeout_is_a_failure_that_respects_continue_on_error(box):
    box.steps("""
        - {id: slow, run: 'sleep 300 & remember $!; wait', timeout-minutes: 0.01, continue-on-error: true}
        - run: mark ${{ steps.slow.outcome }}
    """)
    assert "timed out" in box.run().text
    assert (box.marks, box.leftovers()) == (["failure"], [])


def test_signals_escalate_until_the_step_ends(box):
    box.write("stoker.toml", "[runners.ubuntu-latest]\ncancel_grace = 0.5")
    box.steps("""
        - timeout-minutes: 0.03
          run: trap 'mark INT' INT; trap 'mark TERM' TERM; remember $$; while :; do sleep 0.05 || true; done
    """)
    box.run(status=1)
    assert (box.marks, box.leftovers()) == (["INT", "TERM"], [])


def test_input_is_closed_and_home_is_private(box):
    box.write(".cache/models/weights", "kept", box.home)
    box.write("stoker.toml", '[runners.ubuntu-latest]\nkeep = ["~/.cache/models"]')
    before = (box.home / ".gitconfig").read_text()
    box.steps("- run: cat; git config --global user.name other; mark $(cat ~/.cache/models/weights) $(ls -A)")
    box.run()
    assert box.marks == ["kept"]
    assert (box.home / ".gitconfig").read_text() == before
    assert (box.home / ".cache/models/weights").exists()


def test_sudo_needs_permission(box):
    box.write("stoker.toml", '[runners."*"]\nsudo = false')
    box.command("sudo", 'mark sudo "$@"')
    box.steps("- run: sudo tidy")
    assert "--allow-sudo" in box.run(status=1).text
    assert box.marks == []
    box.run("--allow-sudo")
    assert box.marks == ["sudo tidy"]


def test_the_callers_token_is_not_inherited(box):
    box.env |= {"GITHUB_TOKEN": "mine", "GH_TOKEN": "mine"}
    box.steps('- run: mark "[$GITHUB_TOKEN$GH_TOKEN.${{ github.token }}${{ secrets.GITHUB_TOKEN }}]"')
    box.run()
    box.run("--secret", "GITHUB_TOKEN")
    assert box.marks == ["[.]", "[.minemine]"]


def test_skip_step(box):
    box.steps("""
        - {name: Free disk space, run: mark disk}
        - uses: some/action@v1
        - {id: third, run: mark one}
        - run: mark kept
    """)
    text = box.run(*(f"--skip-step={pattern}" for pattern in ("free*", "some/action", "third", "disc"))).text
    assert text.count("matches no step") == text.count("'disc' matches no step") == 1
    assert box.marks == ["kept"]


def test_output_that_is_not_text_is_kept(box):
    box.steps(r"- run: printf 'a\377b\r\nprogress\rend \0 last'")
    assert "[a] a\ufffdb\n[a] progress\n[a] end \0 last\n" in box.run().text


def test_background_steps_join_at_their_wait(box):
    box.steps("""
        - {id: one, background: true, run: 'await second; echo v=1 >> $GITHUB_OUTPUT; echo E=2 >> $GITHUB_ENV'}
        - run: mark "before [${{ steps.one.outputs.v }}$E]"; mark second
        - wait: one
        - run: mark after ${{ steps.one.outputs.v }}$E
        - {id: server, background: true, run: 'remember $$; mark up; sleep 300'}
        - run: await up
        - cancel: server
        - parallel:
            - run: mark left; await right
            - run: await left; mark right
    """)
    box.run()
    assert box.marks == ["before []", "second", "after 12", "up", "left", "right"]
    assert box.leftovers() == []


@pytest.mark.parametrize(("wait", "marks"), [("- wait-all:", ["between"]), ("", ["between", "after"])])
def test_background_failure_fails_the_job(box, wait, marks):
    box.steps(f"- {{background: true, run: exit 1}}\n- run: mark between\n{wait}\n- run: mark after")
    box.run(status=1)
    assert box.marks == marks


def test_an_action_that_times_out_still_cleans_up(box):
    steps = (
        "{run: sleep 60, shell: sh}, {run: mark next, shell: sh}, {run: sleep 0.2; mark clean, shell: sh, if: always()}"
    )
    box.write("slow/action.yml", f"runs: {{using: composite, steps: [{steps}]}}")
    box.steps("[{uses: actions/checkout@v4}, {uses: ./slow, timeout-minutes: 0.01}]")
    assert "timed out" in box.run(status=1).text
    assert box.marks == ["clean"]


def test_a_process_that_outlives_its_step_cannot_change_that_step(box):
    box.steps("""
        - id: early
          run: (await next; echo ::set-output name=late::1; echo ::add-mask::hidden-late; mark printed) &
        - run: mark next; await printed; sleep 0.2
        - run: mark "[${{ steps.early.outputs.late }}]"; echo hidden-"late"
    """)
    assert "[a] ***\n" in box.run().text
    assert box.marks[-1] == "[]"
