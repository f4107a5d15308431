"""Lists what a leg does, in order: the calls of its scripts and the actions that it uses.

Composite actions and shell scripts of the working tree are followed. Steps that cannot run in a passing job are left
out.
"""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from stoker.checks.analysis.symbolic import Contexts, Unknown, decide_condition, evaluate_node_partially, known_text
from stoker.checks.local_actions import ACTION_FILES
from stoker.checks.obstacles.model import Certainty, Place, RunConditions
from stoker.errors import StokerError
from stoker.expressions import syntax
from stoker.expressions.evaluator import Pending
from stoker.expressions.values import Value, find_key
from stoker.workflow.model import ActionDefinition, ScriptStep, StepDefinition, UsesReference, UsesStep
from stoker.workflow.nodes import Node, Position, fields
from stoker.workflow.parse import parse_action
from stoker.workflow.plan import LegSource
from stoker.workflow.shell_calls import SHELLS, Call, Circumstances, ShellOptions, find_calls, parse_shell_options
from stoker.workflow.shell_parser import MAX_LENGTH, Command, Word
from stoker.workflow.skip_steps import matches_step, unevaluated_name

UNKNOWN = "$UNKNOWN"
"""Stands in a script for a value that only the run knows."""

_WORKSPACE = "$GITHUB_WORKSPACE"
_MAX_DEPTH = 3
_MAX_FILES = 50
_LOGIN_SHELL = re.compile(r"\s-[a-z]*[li][a-z]*\b|--login")
_LEADING_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_IN_A_PASSING_JOB: Contexts = {"success()": True, "failure()": False, "cancelled()": False}


class _Activity(Struct, frozen=True):
    place: Place
    circumstances: Circumstances

    def certainty(self, is_sure: bool = True) -> Certainty:
        """Return how certain it is that the job stops if this fails. `is_sure` says whether it is sure to fail."""
        return "certain" if is_sure and self.circumstances == Circumstances() else "likely"


class Called(_Activity, frozen=True):
    call: Call
    is_in_branch: bool = False
    """Whether it is made depends on a condition in a script, and not only on a step's `if`."""
    is_followed: bool = False
    """It runs a script of the working tree, whose calls come next."""
    path_variables: dict[str, str] = {}
    """The variables that are known to hold an absolute path."""

    def expand(self, word: str) -> str:
        """Fill in the variable that a word begins with, if that is a known path."""
        match = _LEADING_VARIABLE.match(word)
        path = match and self.path_variables.get(match[1] or match[2])
        return path + word[match.end() :] if match and path else word

    @property
    def is_guarded(self) -> bool:
        """Whether the script may have tested for what the call needs, or provides for its failure."""
        return self.is_in_branch or self.circumstances.handled


class Used(_Activity, frozen=True):
    """An action other than a composite one of the working tree."""

    action: UsesReference
    inputs: dict[str, str]
    """The inputs that are not empty, by their names in lower case."""


class Unreadable(Struct, frozen=True):
    """Something that may change the job in any way, such as a script in Python or a login shell's profile."""


Activity: TypeAlias = Called | Used | Unreadable


def _with_unknowns(value: Value) -> Value:
    if isinstance(value, Pending):
        return Unknown(value.what)
    return {key: _with_unknowns(item) for key, item in value.items()} if isinstance(value, dict) else value


def leg_contexts(source: LegSource) -> Contexts:
    """Return the contexts of a planned leg on Linux, for partial evaluation."""
    contexts = source.contexts | {name: _with_unknowns(source.contexts[name]) for name in ("needs", "inputs")}
    github = Unknown("github", known=contexts["github"] | {"workspace": _WORKSPACE, "job": source.job.id})
    return contexts | {"github": github, "runner": Unknown("runner", known={"os": "Linux"})}


@lru_cache(maxsize=256)
def _read(root: Path, path: str) -> str | None:
    """Return the text of a small file in the working tree, or None."""
    try:
        file = Path(os.path.realpath(root / path))
        if file.is_relative_to(root.resolve()) and file.is_file() and file.stat().st_size <= MAX_LENGTH:
            return file.read_text(encoding="utf-8", errors="replace")
    except (OSError, ValueError):
        pass
    return None


@lru_cache(maxsize=64)
def _read_action(root: Path, folder: str) -> tuple[str, str, ActionDefinition] | None:
    """Return the path, text and definition of a local action, or None if it is missing or invalid."""
    for name in ACTION_FILES:
        file = os.path.normpath(os.path.join(folder, name))
        if (source := _read(root, file)) is not None:
            try:
                return file, source, parse_action(file, source)
            except StokerError:
                break
    return None


def _in_workspace(folder: str | None, path: str) -> str | None:
    """Return a path relative to the workspace, or None if it is unknown. `folder` is the current one."""
    if (inside := re.sub(r"^\$\{?GITHUB_WORKSPACE\}?", ".", path)) != path:
        folder = "."
    if folder is None or "$" in inside or inside.startswith(("/", "~", "-")):
        return None
    return os.path.normpath(os.path.join(folder, inside))


class _StepScope(Struct, frozen=True):
    """The file that some steps are in, and what they get from around them."""

    file: str
    source: str
    contexts: Contexts
    env: dict[str, Value]
    defaults: dict[str, Node]
    circumstances: Circumstances = Circumstances()
    depth: int = 0
    is_in_branch: bool = False


def _implied_call(scope: _StepScope, node: Node, *texts: str) -> Called:
    """Return the call that a key of a step amounts to, such as `cd` for its `working-directory`."""
    words = [Word(text, 0) for text in texts]
    place = Place(scope.file, scope.source, node.at)
    return Called(place, scope.circumstances, Call(words, Command(words), Circumstances()))


class _Walker:
    def __init__(self, conditions: RunConditions) -> None:
        self.conditions = conditions
        self.has_tree = False
        """Whether the workspace holds the working tree."""
        self.exports = ""
        """The scripts so far that write to GITHUB_ENV."""
        self.files_left = _MAX_FILES

    def with_env(self, scope: _StepScope, node: Node | None) -> _StepScope:
        """Add the variables of an `env` key. One that a script has exported since counts as unknown."""
        env = {name: value for name, value in scope.env.items() if f"{name}=" not in self.exports}
        contexts = scope.contexts | {"env": Unknown("env", known=env)}
        env = env | {name: evaluate_node_partially(value, contexts) for name, value in fields(node).items()}
        return replace(scope, env=env, contexts=contexts | {"env": Unknown("env", known=env)})

    def in_steps(self, steps: tuple[StepDefinition, ...], outer: _StepScope) -> Iterator[Activity]:
        for step in steps:
            scope = self.with_env(outer, step.env)
            runs = decide_condition(
                syntax.parse(step.condition.source if step.condition else "true"), scope.contexts | _IN_A_PASSING_JOB
            )
            patterns = self.conditions.skip_steps
            if runs is False or any(matches_step(pattern, step, unevaluated_name(step)) for pattern in patterns):
                continue
            may_fail = evaluate_node_partially(step.continue_on_error, scope.contexts)
            own = Circumstances(runs is None, may_fail is True, isinstance(may_fail, Unknown))
            scope = replace(scope, circumstances=own.within(outer.circumstances))
            if not scope.env.keys().isdisjoint(("PATH", "HOME", "BASH_ENV")):
                yield Unreadable()
            if isinstance(step.body, ScriptStep):
                yield from self.in_run_step(step.body, scope)
            elif isinstance(step.body, UsesStep):
                yield from self.in_uses_step(step.body, scope)

    def in_uses_step(self, body: UsesStep, scope: _StepScope) -> Iterator[Activity]:
        given = {name: evaluate_node_partially(node, scope.contexts) for name, node in fields(body.inputs).items()}
        is_local = body.action.kind == "workspace" and self.has_tree and scope.depth < _MAX_DEPTH
        found = _read_action(self.conditions.root, body.action.path) if is_local and self.files_left else None
        if found and found[2].using == "composite":
            self.files_left -= 1
            file, source, action = found
            inputs = {name: evaluate_node_partially(node, scope.contexts) for name, node in action.defaults.items()}
            inputs |= {find_key(inputs, name) or name: value for name, value in given.items()}
            inputs = {name: item if isinstance(item, Unknown) else known_text(item) for name, item in inputs.items()}
            github = scope.contexts["github"]
            github = replace(github, known=github.known | {"action_path": f"{_WORKSPACE}/{os.path.dirname(file)}"})
            contexts = scope.contexts | {"inputs": inputs, "github": github}
            inner = _StepScope(file, source, contexts, scope.env, {}, scope.circumstances, scope.depth + 1)
            yield from self.in_steps(action.steps, inner)
            return
        texts = {name.lower(): known for name, value in given.items() if (known := known_text(value, UNKNOWN))}
        if body.action.name == "actions/checkout" and texts.get("path", ".") in (".", "./"):
            repository = scope.contexts["github"].known["repository"]
            self.has_tree = texts.get("repository", repository).lower() == repository.lower()
        yield Used(Place(scope.file, scope.source, body.action.at), scope.circumstances, body.action, texts)

    def in_run_step(self, body: ScriptStep, scope: _StepScope) -> Iterator[Activity]:
        def value(node: Node | None) -> str:
            return known_text(evaluate_node_partially(node, scope.contexts), UNKNOWN)

        shell_node = body.shell or scope.defaults.get("shell")
        directory_node = body.directory or scope.defaults.get("working-directory")
        shell, directory, script = value(shell_node).strip(), value(directory_node), value(body.source)
        options = parse_shell_options(shell)
        if shell_node and options is None:
            yield _implied_call(scope, shell_node, shell.split()[0])
        if directory_node and directory.startswith("/"):
            yield _implied_call(scope, directory_node, "cd", directory)
        if options is None or _LOGIN_SHELL.search(shell) or len(script) > MAX_LENGTH:
            yield Unreadable()
        if options:
            yield from self.in_script(script, options, _in_workspace(".", directory), scope, body.source)
        if "GITHUB_ENV" in script:
            self.exports += script

    def in_script(
        self, script: str, options: ShellOptions, folder: str | None, scope: _StepScope, node: Node | None
    ) -> Iterator[Activity]:
        """`node` is the `run` value that holds the script, or None if the script is the whole of the scope's file."""
        scope = replace(scope, env={name: value for name, value in scope.env.items() if f"{name}=" not in script})
        paths = {name: value for name, value in scope.env.items() if isinstance(value, str) and value.startswith("/")}
        for call in find_calls(script, options.errexit, options.pipefail):
            word = next(iter(call.words or call.command.words))
            if node:
                place = Place(scope.file, scope.source, node.at, (node, word))
            else:
                place = Place(scope.file, scope.source, Position(word.line + 1, 1))
            circumstances = call.circumstances.within(scope.circumstances)
            found = self.find_script(call, options, folder) if scope.depth < _MAX_DEPTH else None
            is_in_branch = scope.is_in_branch or call.circumstances.conditional
            yield Called(place, circumstances, call, is_in_branch, found is not None, paths)
            if found:
                self.files_left -= 1
                file, source, inner_options = found
                inner = replace(scope, file=file, source=source, circumstances=circumstances)
                inner = replace(inner, depth=scope.depth + 1, is_in_branch=is_in_branch)
                yield from self.in_script(source, inner_options, folder, inner, None)
            elif call.name in ("cd", "pushd", "popd"):
                is_plain = len(call.words) == 2 and not call.circumstances.conditional
                folder = _in_workspace(folder, call.words[1].text) if is_plain else None

    def find_script(
        self, call: Call, options: ShellOptions, folder: str | None
    ) -> tuple[str, str, ShellOptions] | None:
        """Return the path, text and starting options of the working tree's shell script that a call runs, if any."""
        words = [word.text for word in call.words]
        is_sourced = call.name in ("source", ".")
        if is_sourced or SHELLS.fullmatch(call.name):
            index = next((n for n, word in enumerate(words) if n and not word.startswith("-")), None)
        else:
            index = 0 if words and "/" in words[0] else None
        file = None if index is None else _in_workspace(folder, words[index])
        if not (file and self.has_tree and self.files_left) or (source := _read(self.conditions.root, file)) is None:
            return None
        if is_sourced:
            return file, source, options
        command_line = " ".join(words[:index]) if index else source.partition("\n")[0]
        if not index and not re.match(r"#!.*\b(?:ba|z|da)?sh\b", command_line):
            return None
        return file, source, ShellOptions().apply(command_line.split())


def list_activities(
    source: LegSource, contexts: Contexts, env: dict[str, str], conditions: RunConditions
) -> list[Activity]:
    """`env` holds the variables that the command line and the runner entry give to every step."""
    workflow, job = source.workflow, source.job
    walker = _Walker(conditions)
    defaults = fields(job.defaults or workflow.defaults)
    scope = _StepScope(workflow.file, workflow.source, contexts, dict(env), defaults)
    return list(walker.in_steps(job.steps, walker.with_env(walker.with_env(scope, workflow.env), job.env)))
