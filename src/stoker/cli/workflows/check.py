"""`stoker check`: reports mistakes in workflow and action files."""

import os
from pathlib import Path

import click

from stoker.checks import formats
from stoker.checks.analysis.runners import RunnerResolver
from stoker.checks.findings import RULES
from stoker.checks.local_actions import ACTION_FILES, errors_in_local_actions
from stoker.checks.review import review_action, review_workflow
from stoker.cli.options import repeatable_option
from stoker.cli.terminal import output
from stoker.config import files as config_files
from stoker.errors import StokerError, suggest
from stoker.files import NotUtf8Error, read_text
from stoker.project import catalog
from stoker.project.location import find_root, working_folder
from stoker.wording import plural, strip_escapes
from stoker.workflow.diagnostics import Diagnostic, InvalidFileError


def _check_file(path: Path, root: Path, hardware: RunnerResolver) -> list[Diagnostic]:
    name = catalog.display_path(path, root)
    try:
        if path.name in ACTION_FILES and path.parent.name != "workflows":
            found = review_action(name, read_text(path))
        else:
            workflow = catalog.load_file(path, root).workflow
            found = [*review_workflow(workflow, hardware), *errors_in_local_actions(workflow, root)]
    except InvalidFileError as error:
        found = error.problems
    except NotUtf8Error as error:
        found = [Diagnostic(name, error.line, 1, error.reason, error.hint, "file")]
    except StokerError as error:
        found = [Diagnostic(name, 1, 1, error.message, error.hint, "file")]
    return [problem.in_file(catalog.display_path(root / problem.file, working_folder())) for problem in found]


def _files_to_check(paths: tuple[Path, ...]) -> list[Path]:
    """Return the files to check. A whole project includes its own actions."""
    root = find_root(paths) or working_folder()
    projects = [path.resolve() for path in paths if os.path.isdir(path)] if paths else [root]
    patterns = [f"{place}{name}" for place in ("", ".github/actions/**/") for name in ACTION_FILES]
    actions = sorted(file for project in projects for pattern in patterns for file in project.glob(pattern))
    return list(dict.fromkeys([*catalog.find_files(paths, root), *actions]))


def _check_files(files: list[Path], config: Path | None) -> list[Diagnostic]:
    """Check the files. A called workflow is checked once for each caller, but its warnings are reported only once."""
    roots = {folder: find_root([folder]) or working_folder() for folder in {path.parent for path in files}}
    hardware = {root: RunnerResolver(config_files.load(root, config)) for root in set(roots.values())}
    found: dict[object, Diagnostic] = {}
    for path in files:
        for problem in _check_file(path, roots[path.parent], hardware[roots[path.parent]]):
            key = problem if problem.severity == "error" else (problem.file, problem.line, problem.column, problem.rule)
            found.setdefault(key, problem)
    return sorted(found.values())


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path, readable=False), metavar="[PATH]...")
@click.option("--format", "form", type=click.Choice(["text", "json", "sarif", "github"]), help="Default: text.")
@repeatable_option("--ignore", "ignored", "RULE", "Leave out the warnings of this rule.")
@click.option("--config", type=click.Path(path_type=Path), metavar="FILE", help="An additional stoker.toml.")
@output.json_option
def check(
    paths: tuple[Path, ...], form: str | None, ignored: tuple[str, ...], config: Path | None, as_json: bool
) -> int:
    """Report the mistakes in workflows and actions.

    A PATH is a file, a project or a folder of workflows. Nothing is fetched and nothing runs.
    The status is 2 for what GitHub would refuse to load, and 1 for warnings alone.
    A comment '# stoker: ignore[RULE]' silences a warning on its line, or in the step or job below it.
    """
    if as_json and form not in (None, "json"):
        raise StokerError(f"--json and --format {form} cannot be combined", "remove one of them")
    for rule in ignored:
        if rule not in RULES:
            raise StokerError(f"--ignore: there is no rule '{rule}'", suggest(rule, RULES))
    files = _files_to_check(paths)
    findings = [problem for problem in _check_files(files, config) if problem.rule not in ignored]
    errors = sum(problem.severity == "error" for problem in findings)
    if as_json or form in ("json", "sarif"):
        output.print_json(formats.as_sarif(findings) if form == "sarif" else formats.as_json(findings))
    else:
        for problem in findings:
            output.echo(strip_escapes(formats.as_annotation(problem) if form == "github" else problem.render()))
        counts = f"{plural(errors, 'error')}, {plural(len(findings) - errors, 'warning')}"
        output.echo(f"Checked {plural(len(files), 'file')}: {counts}")
    if errors:
        return 2
    return 1 if findings else 0
