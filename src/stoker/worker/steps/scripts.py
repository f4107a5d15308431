"""Runs `run:` steps."""

import os
import re
from functools import lru_cache

from stoker.errors import StokerError, suggest
from stoker.worker.command_line import split_command_line
from stoker.worker.steps.running_step import RunningStep
from stoker.workflow.evaluation import evaluate_text
from stoker.workflow.model import ScriptStep

_USUAL_ARGUMENTS = {
    "bash": "--noprofile --norc -e -o pipefail {0}",
    "sh": "-e {0}",
    "python": "{0}",
    "pwsh": "-command \". '{0}'\"",
    "powershell": "-command \". '{0}'\"",
    "cmd": '/D /E:ON /V:OFF /S /C "CALL \\"{0}\\""',
}
_BRACES = re.compile(r"\{\{|\}\}|\{0\}|[{}]")
_EXTENSIONS = {"bash": ".sh", "sh": ".sh", "python": ".py", "pwsh": ".ps1", "powershell": ".ps1", "cmd": ".cmd"}
_POWERSHELL = "$ErrorActionPreference = 'stop'\n{}\nif (Test-Path variable:LASTEXITCODE) {{ exit $LASTEXITCODE }}"


@lru_cache
def _shell_template(shell: str) -> tuple[str, ...]:
    """Return the command template for a `shell:` value."""
    program, _, arguments = shell.partition(" ")
    arguments = arguments.lstrip() or _USUAL_ARGUMENTS.get(program, "")
    braces = set(_BRACES.findall(arguments))
    if "{0}" not in braces:
        raise StokerError(f"the shell '{shell}' has no '{{0}}' for the script", suggest(shell, _USUAL_ARGUMENTS))
    if braces & {"{", "}"}:
        raise StokerError(f"the shell '{shell}' has a brace that is not part of '{{0}}'", "double that brace")
    return program, *split_command_line(arguments)


def run_script(running: RunningStep, script: ScriptStep) -> None:
    """Write the step's script to a file, and run it with its shell."""
    running.github |= {"action_repository": "", "action_ref": ""}  # even inside an action, as on GitHub
    job, scope = running.job, running.input_scope()
    defaults = {} if running.caller else job.env.run_defaults
    source = evaluate_text(script.source, scope)
    shell_name = evaluate_text(script.shell, scope) or defaults.get("shell")
    shell = _shell_template(shell_name) if shell_name else None
    if folder := evaluate_text(script.directory, scope) if script.directory else defaults.get("working-directory"):
        running.folder = os.path.join(job.folders.workspace, folder)
    template, source = running.executor.prepare_script(shell, source)
    extension = _EXTENSIONS.get(shell[0].lower(), "") if shell else ".sh"
    path = job.runner_files.temp_path(extension)
    with open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        file.write(_POWERSHELL.format(source) if extension == ".ps1" else source)
    (program, *arguments), script_path = template, running.executor.files.inside(path)
    running.execute([program, *(word.format(script_path) for word in arguments)])
