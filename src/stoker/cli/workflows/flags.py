"""The flags that `run`, `plan`, `sweep` and `rerun` share, and the validated setup that they produce."""

import os
from collections.abc import Callable
from pathlib import Path

import click
from msgspec import Struct
from msgspec.structs import replace

from stoker.checks.before_run import warnings_before_run
from stoker.cli import option_values
from stoker.cli.options import RUN_ID, combine_options, repeatable_option
from stoker.cli.setup.completion import completer
from stoker.cli.terminal import output
from stoker.config import files as config
from stoker.config.settings import Settings
from stoker.errors import StokerError, suggest
from stoker.files import read_text
from stoker.git.worktree import at_commit, merge_base
from stoker.project.catalog import FetchWorkflow, WorkflowFinder, WorkingTreeWorkflows
from stoker.project.events import EventOptions
from stoker.project.location import Project, find_project
from stoker.project.triggering import TriggerDecision, TriggerEvaluator, TriggerResult
from stoker.protocol.choices import Options
from stoker.workflow.diagnostics import InvalidFileError
from stoker.workflow.grammar import EVENTS
from stoker.workflow.selection import JobSelection, group_values
from stoker.workflow.triggers import TriggerEvent

_PATH = click.Path(path_type=Path, readable=False)


session_options = combine_options(
    repeatable_option(
        "--secret", "secrets", "NAME[=VALUE]", "A secret. With no value, it is read from the environment."
    ),
    click.option("--secrets-file", "secrets_files", type=_PATH, multiple=True, help="Secrets, as in a .env file."),
    click.option("--config", type=_PATH, help="A stoker.toml that overrides the user's and the repository's."),
    click.option(
        "--jobs", "slots", type=click.IntRange(1), metavar="N", help="How many jobs without GPUs run at once."
    ),
    click.option("--share", is_flag=True, help="Also take GPUs that processes outside Stoker are using."),
    click.option("--allow-sudo", is_flag=True, help="Let steps use the real sudo, with no sandbox."),
    click.option("--shell-on-failure", is_flag=True, help="Open a shell where a step fails, with its GPUs held."),
    click.option("--keep-workspace", is_flag=True, help="Keep the workspace of a job that fails."),
    click.option("--plain", is_flag=True, help="Print every log line, even on a terminal."),
    output.json_option,
)
selection_options = combine_options(
    click.argument("files", nargs=-1, type=_PATH, metavar="[FILE]...", shell_complete=completer("file")),
    click.option(
        "--event",
        default="",
        metavar="NAME",
        shell_complete=completer("event"),
        help="The event. Default: a push, or else a pull request.",
    ),
    click.option("--payload", type=_PATH, help="The event's webhook payload. Missing fields come from git."),
    click.option("--branch", default="", metavar="NAME", help="The branch that is pushed, or a pull request's head."),
    click.option("--tag", default="", metavar="NAME", help="The tag that is pushed or released."),
    click.option("--base", default="", metavar="NAME", help="A pull request's base. Default: the default branch."),
    click.option(
        "--job",
        "jobs",
        metavar="ID",
        multiple=True,
        shell_complete=completer("job"),
        help="Only this job, and those that it needs. CALLER/ID reaches into a called workflow.",
    ),
    repeatable_option("--matrix", "matrix", "KEY=VALUE", "Only the legs with this value."),
    click.option("--force", is_flag=True, help="Run the jobs named with --job whatever their 'if' says."),
    repeatable_option("--input", "inputs", "NAME=VALUE", "An input of workflow_dispatch or workflow_call."),
    repeatable_option("--var", "variables", "NAME=VALUE", "A value of the 'vars' context."),
    repeatable_option(
        "--env", "env", "NAME=VALUE", "A variable for every step. The workflow's own 'env' overrides it."
    ),
    repeatable_option("--skip-step", "skip_steps", "PATTERN", "Skip steps by id, or by part of their name or action."),
    click.option(
        "--on",
        "pool",
        default="",
        metavar="POOL",
        shell_complete=completer("pool"),
        help="The pool to run every job on.",
    ),
    session_options,
)
run_options = combine_options(
    click.option("--ref", default="", metavar="REF", help="A commit to take in place of the working tree."),
    click.option(
        "--reuse",
        type=RUN_ID,
        metavar="RUN",
        help="With --job, take the outputs and artifacts of the jobs that it needs from this run.",
    ),
    selection_options,
)


class SessionFlags(Struct, frozen=True):
    """The flags of every command that runs jobs in the foreground."""

    secrets: tuple[str, ...]
    secrets_files: tuple[Path, ...]
    config: Path | None
    slots: int | None
    share: bool
    allow_sudo: bool
    shell_on_failure: bool
    keep_workspace: bool
    plain: bool
    as_json: bool

    def read_secrets(self) -> dict[str, str]:
        return option_values.read_secrets(self.secrets, self.secrets_files)


class RunFlags(SessionFlags, frozen=True):
    """The flags that also select the workflows, the event and the jobs."""

    files: tuple[Path, ...]
    event: str
    payload: Path | None
    branch: str
    tag: str
    base: str
    jobs: tuple[str, ...]
    matrix: tuple[str, ...]
    force: bool
    inputs: tuple[str, ...]
    variables: tuple[str, ...]
    env: tuple[str, ...]
    skip_steps: tuple[str, ...]
    pool: str
    ref: str = ""
    reuse: int | None = None

    def event_options(self) -> EventOptions:
        if self.event and self.event not in EVENTS:
            raise StokerError(f"--event: there is no event '{self.event}'", suggest(self.event, EVENTS))
        if self.tag and self.branch:
            raise StokerError("--tag and --branch cannot be combined", "remove one of them")
        payload = option_values.parse_json_object(read_text(self.payload), str(self.payload)) if self.payload else {}
        return EventOptions(
            self.event,
            payload,
            self.branch,
            self.tag,
            self.base,
            dict(option_values.parse_pairs("--input", self.inputs)),
        )

    def selection(self) -> JobSelection:
        if self.force and not self.jobs:
            raise StokerError("--force overrides the 'if' of a job named with --job", "add --job ID")
        if self.reuse and not self.jobs:
            raise StokerError("--reuse stands in for the jobs that a job named with --job needs", "add --job ID")
        return JobSelection(self.jobs, group_values(option_values.parse_pairs("--matrix", self.matrix)), self.force)

    def options(self) -> Options:
        if "" in self.skip_steps:
            raise StokerError("--skip-step: an empty pattern would skip every step", "give part of a step's name")
        env = dict(option_values.parse_pairs("--env", self.env))
        return Options(env, self.skip_steps, self.allow_sudo, self.share, self.shell_on_failure, self.keep_workspace)

    def command(self, decision: TriggerDecision) -> tuple[str, ...]:
        """Return the arguments that run this workflow again, without the job selection or any secret's value."""
        words = [os.path.relpath(decision.loaded.path)]
        if self.event or (not self.files and len(decision.loaded.workflow.triggers) > 1):
            words += ["--event", decision.event.name]
        single = {"ref": self.ref, "payload": self.payload, "branch": self.branch, "tag": self.tag, "base": self.base}
        pairs = [*single.items(), ("config", self.config), ("on", self.pool)]
        pairs += (
            ("input", text) for text in self.inputs if text.partition("=")[0].lower() in map(str.lower, decision.inputs)
        )
        pairs += (("secret", text.partition("=")[0]) for text in self.secrets)
        pairs += (("secrets-file", path) for path in self.secrets_files)
        for flag, texts in (("var", self.variables), ("env", self.env), ("skip-step", self.skip_steps)):
            pairs += ((flag, text) for text in texts)
        words += (word for flag, value in pairs if value for word in (f"--{flag}", str(value)))
        switches = {"--share": self.share, "--allow-sudo": self.allow_sudo, "--force": self.force}
        return (*words, *(flag for flag, is_on in switches.items() if is_on))


class RunSetup:
    """The project, the configuration and the parsed flag values of one command, all validated."""

    def __init__(
        self, flags: RunFlags, ref_flag: str = "--ref", while_git_works: Callable[[], object] | None = None
    ) -> None:
        """`ref_flag` is the flag through which the user gave `flags.ref`."""
        self.flags = flags
        self.event_options = flags.event_options()
        self.selection = flags.selection()
        self.options = flags.options()
        self.secrets = flags.read_secrets()
        self.variables = {name.upper(): value for name, value in option_values.parse_pairs("--var", flags.variables)}
        self.project: Project = find_project(flags.files, while_git_works)
        self.settings: Settings = config.load(self.project.tree.root, flags.config)
        self.workflows: WorkflowFinder = WorkingTreeWorkflows(self.project.tree.root)
        if flags.ref:
            from stoker.project.commit_workflows import CommitWorkflows

            self.project = replace(self.project, tree=at_commit(self.project.tree, ref_flag, flags.ref))
            self.workflows = CommitWorkflows(self.project.tree)
        self.files = self.workflows.find(flags.files)
        base = self.event_options.base
        if base and self.project.tree.head and not merge_base(self.project.tree, base.removeprefix("refs/heads/")):
            output.note(f"--base: the repository has no branch '{base}', so every file counts as changed", "warning")
        if flags.pool not in ("", "local", *self.settings.pools):
            hint = suggest(flags.pool, self.settings.pools) or f"add [pools.{flags.pool}] to {config.FILE_NAME}"
            raise StokerError(f"--on: there is no pool '{flags.pool}'", hint)

    def evaluator(self, sha: str, only_planning: bool = False) -> TriggerEvaluator:
        def fetcher(event: TriggerEvent) -> FetchWorkflow:
            from stoker.engine.sources import SourceProvider
            from stoker.project.remote import fetch_workflow

            sources = SourceProvider(config.home(), self.settings, self.project.tree.root, sha, event)
            return lambda origin, path: fetch_workflow(sources, origin, path)

        return TriggerEvaluator(
            self.project,
            self.workflows.load,
            self.event_options,
            self.selection,
            self.variables,
            sha,
            fetcher,
            only_planning,
        )

    def evaluate(self, evaluator: TriggerEvaluator) -> TriggerResult:
        """Decide which workflows are triggered, and print the errors of broken ones.

        An error in a file that several workflows call is printed once.
        """
        result = evaluator.evaluate(self.files, named=bool(self.flags.files))
        errors = result.broken.values()
        invalid_files = [error for error in errors if isinstance(error, InvalidFileError)]
        if problems := [problem for error in invalid_files for problem in error.problems]:
            output.print_error(InvalidFileError(problems))
        for error in errors:
            if not isinstance(error, InvalidFileError):
                output.print_error(error)
        return result


def print_check_warnings(result: TriggerResult, selection: JobSelection) -> None:
    """Print, once each, the static checks' warnings for the triggered workflows."""
    notes = (
        f"{problem.file}:{problem.line}:{problem.column}: {problem.message} [{problem.rule}]\n  hint: {problem.hint}"
        for decision in result.triggered()
        for problem in warnings_before_run(decision.loaded.workflow, decision.event, decision.inputs, selection)
    )
    for note in dict.fromkeys(notes):
        output.note(note, "warning")
