"""Runs the same job on GitHub's real runner and on Stoker, and says what each behaviour in it showed.

A job is described by a mapping with these keys, of which only the first is required:

    behaviours   for each behaviour's name, its steps
    workflow     further keys of the workflow
    job          further keys of the job
    files        files for the workspace
    differences  for a behaviour in which Stoker differs on purpose, words from the row of the manual that says why

A step has `continue-on-error: true` unless it says otherwise. In place of `uses` it can have `action` or
`remote-action`, with the content of an `action.yml`, and `files`, with the other files of that action. Or it has
`evaluate`, with expressions whose values become its outputs.

A behaviour shows the outcome, conclusion and outputs of each of its steps. It also shows each line of the log, name of
a step and output of the job that starts with `@@`, which is replaced by a tag for the behaviour.
"""

import json
import re
from collections import defaultdict

from support.node import give_node
from support.real_runner import RealJob

SECRET = 'hidden "value" 1'
_GIVEN = (f"--secret=SECRET={SECRET}", "--var=VARIABLE=from vars")
_TAGGED = re.compile(r"^((?:##\[\w+\]|Pre |Post )?)seen_(\d+)_(.*)", re.M)
_CONCLUSIONS = {"succeeded": "success", "failed": "failure", "canceled": "cancelled"}
_LAST_STEP = {"if": "always()", "env": {"STEPS": "${{ toJSON(steps) }}"}, "shell": "sh"}
_LAST_STEP["run"] = r"""printf 'steps=%s\n' "$STEPS" | tr -d '\n'; echo"""


class ParityJob:
    """One job, written into a box."""

    def __init__(self, box, description):
        self._box = box
        self._names = list(description["behaviours"])
        self._steps = {}
        self._files = {"action": dict(description.get("files", {})), "remote-action": {"README": ""}}
        steps = [{"uses": "actions/checkout@v4"}]
        for number, (name, given) in enumerate(description["behaviours"].items()):
            for step in json.loads(json.dumps(given).replace("@@", f"seen_{number}_")):
                step = {"id": f"step{len(steps)}", "name": name, "continue-on-error": True} | self._expand(step)
                self._steps[step["id"]] = name, {"uses": step["uses"]} if "uses" in step else {}
                steps.append({key: value for key, value in step.items() if value is not None})
        job = {"runs-on": "ubuntu-latest", "steps": [*steps, _LAST_STEP]} | description.get("job", {})
        workflow = {"name": "parity", "on": "push", "jobs": {"a": job}} | description.get("workflow", {})
        self._workflow = box.workflow(json.dumps(workflow, indent=1, ensure_ascii=False))
        for path, text in self._files["action"].items():
            box.write(path, text.encode()).chmod(0o755)
        box.remote("acme/actions", self._files["remote-action"])
        box.commit()
        give_node(box)

    def _expand(self, step):
        """Add the files of a step's own action to the workspace or to a repository, and have the step use it."""
        if expressions := step.pop("evaluate", None):
            outputs = {f"value{n}": {"value": f"${{{{ toJSON({text}) }}}}"} for n, text in enumerate(expressions)}
            step["action"] = {"outputs": outputs, "runs": {"using": "composite", "steps": []}}
        for kind, uses in (("action", "./{}"), ("remote-action", "acme/actions/{}@main")):
            if (action := step.pop(kind, None)) is not None:
                if isinstance(action, dict):
                    for inner in action["runs"].get("steps") or ():
                        self._expand(inner)
                    action = json.dumps(action, indent=1)
                folder = f"action{len(self._files[kind])}"
                files = {"action.yml": action} | step.pop("files", {})
                self._files[kind] |= {f"{folder}/{name}": text for name, text in files.items()}
                step["uses"] = uses.format(folder)
        return step

    def _observe(self, conclusion, log, steps, outputs):
        seen = defaultdict(list, {"the job": [conclusion, outputs]})
        named = (f"{step['name']}: {_CONCLUSIONS.get(step['conclusion'], step['conclusion'])}" for step in steps)
        for prefix, number, text in _TAGGED.findall("\n".join([log, *named])):
            seen[self._names[int(number)]].append(prefix + text.strip(" "))
        (last_line,) = re.findall(r"^steps=(.*)", log, re.M)
        for step_id, entry in json.loads(last_line).items():
            if step_id in self._steps:  # the runner adds entries of its own for containers
                name, action = self._steps[step_id]
                seen[name].append(action | entry)
        return seen

    def start_on_the_real_runner(self, *options):
        return RealJob(self._box, self._workflow, *_GIVEN, *options)

    def seen_on_the_real_runner(self, started):
        done = started.finish()
        return self._observe(_CONCLUSIONS[done["conclusion"]], done["log"], done["steps"], done["outputs"])

    def start_on_stoker(self):
        return self._box.start("run", "--json", "--event=push", *_GIVEN)

    def seen_on_stoker(self, started):
        started.finish(status=None)
        (job,) = self._box.stoker("show", "--json", status=None).json["jobs"]
        log = "".join(step["text"] for step in self._box.stoker("logs", "--json", status=None).json["logs"])
        return self._observe(job["conclusion"], log, job["steps"], job["outputs"])
