"""`--help`, its examples, and completion in a real shell."""

import re
import shlex
import subprocess

import click
import pytest
from support.box import STOKER

from stoker.cli.app import stoker
from stoker.cli.command_table import COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_each_example_is_understood(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stoker.zip").touch()
    root = click.Context(stoker, info_name="stoker")
    assert COMMANDS[name][1:]
    for example in COMMANDS[name][1:]:
        command = stoker.get_command(root, name)
        assert f"stoker {name} {example}".strip() in command.get_help(root)
        context = command.make_context(name, shlex.split(example), root)
        if isinstance(command, click.Group) and (rest := [*context._protected_args, *context.args]):
            inner, command, rest = command.resolve_command(context, rest)
            command.make_context(inner, rest, context)


def test_help_lists_every_command_with_a_whole_sentence(box):
    listing = box.stoker("--help").out.partition("Workflows:")[2]
    assert re.findall(r"^  (\w[\w-]*) ", listing, re.M) == list(COMMANDS)
    assert "..." not in listing


def test_bash_completes_commands_workflows_jobs_and_pools(box):
    box.jobs("test:\n  steps: [run: a]\ntidy:\n  steps: [run: a]", name="ci.yml")
    box.jobs("tune:\n  steps: [run: a]", name="nightly.yml")
    box.workflow("jobs: [", "broken.yml")
    box.write("stoker.toml", '[pools.lab]\nkind = "slurm"')
    box.command("stoker", f'exec {shlex.join(STOKER)} "$@"')
    wanted = {
        "qu": "quarantine",
        "run n": "nightly.yml",
        "run --job t": "test tidy tune",
        "plan ci.yml --job t": "test tidy",
        "run --on l": "lab local",
        "run --event pull_request_t": "pull_request_target",
        "secret s": "set",
        "nonsense x": "",
    }
    ask = 'ask() ( COMP_WORDS=(stoker "$@") COMP_CWORD=$#; _stoker_completion stoker; echo ${COMPREPLY[*]} )'
    script = "\n".join(['eval "$(stoker completion bash)"', ask, *(f"ask {typed}" for typed in wanted)])
    done = subprocess.run(["bash", "-c", script], cwd=box.repo, env=box.env, capture_output=True, text=True)
    assert (done.stdout.split("\n")[:-1], done.stderr) == (list(wanted.values()), "")
