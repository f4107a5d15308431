"""An exception in Stoker's own code is reported as a bug. It is not the machine's fault, and is not tried again."""

import pytest

PLANT = """
import importlib

def broken(*_, **__):
    raise ZeroDivisionError("planted")

module, *names, last = "{}".split(":")
owner = importlib.import_module(module)
for name in names:
    owner = getattr(owner, name)
setattr(owner, last, broken)
"""
PLACES = {
    "a step": "stoker.worker.actions.builtin.checkout:_prepare",
    "a job's set-up": "stoker.worker.job:_give_notices",
    "a worker's start": "stoker.worker.state:JobState:__init__",
    "a supervisor": "stoker.supervisor.limits.enforcer:LimitEnforcer:relay",
}


def plant(box, place):
    """Make the function at `place`, MODULE:NAME or MODULE:CLASS:NAME, raise in the sandbox's later commands."""
    box.write("planted/sitecustomize.py", PLANT.format(place), box.top)
    box.env["PYTHONPATH"] = str(box.top / "planted")


@pytest.mark.parametrize("background", ["false", "true"])
def test_a_bug_in_a_step_fails_the_job_and_clean_up_steps_still_run(box, background):
    plant(box, PLACES["a step"])
    box.steps(f"""
        - run: mark tried
        - {{uses: actions/checkout@v4, background: {background}}}
        - {{if: always(), run: mark cleaned up}}
    """)
    (job,) = box.start("run", "--json").finish(1, meets_a_bug=True).json["runs"][0]["jobs"]
    assert "Stoker has a bug: ZeroDivisionError('planted') at worker/actions/builtin/checkout.py:" in job["reason"]
    assert (job["internal_error"], job["machine_fault"], box.marks) == (True, False, ["tried", "cleaned up"])
    assert "likely_cause" not in job


@pytest.mark.parametrize("place", list(PLACES)[1:])
def test_a_bug_outside_the_steps_fails_the_job_and_leaves_nothing_behind(box, place):
    plant(box, PLACES[place])
    box.steps("- run: sleep 300 & remember $!")
    run = box.start("run")
    assert run.process.wait(90) == 1
    (job,) = box.start("show", "--all", "--json").finish(meets_a_bug=True).json["jobs"]
    assert "Stoker has a bug" in job["reason"]
    assert (job["internal_error"], job["machine_fault"], box.leftovers()) == (True, False, [])


def test_a_bug_in_a_command_is_reported(box):
    plant(box, "stoker.store.history.runs:RunStore:latest")
    command = box.start("runs", "--json")
    assert command.process.wait(90) == 1
    assert "error: Stoker has a bug: ZeroDivisionError('planted')" in command.text()


def test_a_bad_input_is_not_a_bug(box):
    box.steps('- {uses: actions/checkout@v4, with: {path: "a\\0b"}}')
    assert "the input 'path' holds a NUL character" in box.run(status=1).text
