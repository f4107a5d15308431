"""Runs `run:` steps."""

import os
from functools import lru_cache

from stoker.errors import StokerError, suggest
from stoker.worker.command_line import split_command_line
from stoker.worker.steps.running_step import RunningStep
from stoker.workflow.evaluation import evaluate_text
from stoker.workflow.model import ScriptStep

_SHELLS = {
    "bash": "bash --noprofile --norc -e -o pipefail {0}",
    "sh": "sh -e {0}",
    "python": "python {0}",
    "pwsh": "pwsh -command \". '{0}'\"",
    "powershell": "powershell -command \". '{0}'\"",
    "cmd": 'cmd /D /E:ON /V:OFF /S /C "CALL \\"{0}\\""',
}
_EXTENSIONS = {"bash": ".sh", "sh": ".sh", "python": ".py", "pwsh": ".ps1", "powershell": ".ps1", "cmd": ".cmd"}
_POWERSHELL = "$ErrorActionPreference = 'stop'\n{}\nif (Test-Path variable:LASTEXITCODE) {{ exit $LASTEXITCODE }}"


@lru_cache
def _shell_template(shell: str) -> tuple[str, ...]:
    """Return the command template for a `shell:` value."""
    template = _SHELLS.get(shell.strip().lower(), shell)
    if "{0}" not in template:
        raise StokerError(f"the shell '{shell}' has no '{{0}}' for the script", suggest(shell, _SHELLS))
    return tuple(split_command_line(template, f"the shell '{shell}'"))


def run_script(running: RunningStep, script: ScriptStep) -> None:
    """Write the step's script to a file, and run it with its shell."""
    job, scope = running.job, running.input_scope()
    defaults = {} if running.caller else job.env.run_defaults
    source = evaluate_text(script.source, scope)
    shell_name = evaluate_text(script.shell, scope) or defaults.get("shell")
    shell = _shell_template(shell_name) if shell_name else None
    if folder := evaluate_text(script.directory, scope) or defaults.get("working-directory"):
        running.folder = os.path.join(job.folders.workspace, folder)
    template, source = running.executor.prepare_script(shell, source)
    extension = _EXTENSIONS.get(shell[0].lower(), "") if shell else ".sh"
    path = job.runner_files.temp_path(extension)
    with open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        file.write(_POWERSHELL.format(source) if extension == ".ps1" else source)
    running.execute([word.replace("{0}", running.executor.files.inside(path)) for word in template])
