"""The built-in styfle/cancel-workflow-action, which cancels Stoker's own runs."""

import re

from stoker.protocol import job_api
from stoker.worker.actions.inputs import ActionInputs
from stoker.worker.steps.running_step import RunningStep


def cancel_runs(running: RunningStep, inputs: ActionInputs) -> None:
    workflows = tuple(re.findall(r"[^,\s]+", inputs.text("workflow_id")))
    if numeric := [name for name in workflows if name.isdecimal()]:
        running.log.annotate("warning", f"Stoker knows workflows by file name, not by GitHub's id {numeric[0]}")
    request = job_api.CancelRuns(
        workflows,
        inputs.flag("ignore_sha"),
        inputs.flag("all_but_latest"),
        inputs.text("only_status"),
        inputs.flag("force_cancel"),
    )
    cancelled = running.api.call(request, list[int])
    running.log.say(f"Cancelling runs: {', '.join(map(str, cancelled))}" if cancelled else "No run is superseded")
