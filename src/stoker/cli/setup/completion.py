"""`stoker completion`, and the shell completion of a project's workflows, jobs and pools."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import click

from stoker.errors import StokerError


def _workflow_files(context: click.Context) -> tuple[Path, list[Path]]:
    from stoker.project.catalog import find_files
    from stoker.project.location import find_root, working_folder

    named = context.params.get("files") or [Path(word) for word in context.args if not word.startswith("-")]
    root = find_root(named) or working_folder()
    return root, find_files(named, root)


def _candidates(kind: str, context: click.Context) -> Iterable[str]:
    from stoker.config import files
    from stoker.project.catalog import load_file
    from stoker.project.location import find_root
    from stoker.workflow.grammar import EVENTS

    if kind == "event":
        yield from EVENTS
    elif kind == "pool":
        yield from ("local", *files.load(find_root(), context.params.get("config")).pools)
    elif kind == "file":
        yield from (path.name for path in _workflow_files(click.Context(context.command))[1])
    else:
        root, paths = _workflow_files(context)
        for path in paths:
            with suppress(StokerError):
                yield from load_file(path, root).workflow.jobs


def completer(kind: Literal["file", "job", "event", "pool"]) -> Callable[[click.Context, object, str], list[object]]:
    """Return a `shell_complete` callback for this kind of name.

    It ignores errors in files, which must not be printed into the user's command line.
    """

    def complete(context: click.Context, _: object, typed: str) -> list[object]:
        from click.shell_completion import CompletionItem

        found: list[object] = []
        with suppress(StokerError, OSError):
            found += (CompletionItem(name) for name in sorted({*_candidates(kind, context)}) if name.startswith(typed))
        if not found and kind == "file":
            return [CompletionItem(typed, "file")]
        return found

    return complete


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags, workflows and jobs.

    \b
    In ~/.bashrc:  eval "$(stoker completion bash)"
    In ~/.zshrc:   eval "$(stoker completion zsh)"
    For fish:      stoker completion fish > ~/.config/fish/completions/stoker.fish
    """
    from click.shell_completion import get_completion_class

    shell_class = get_completion_class(shell)
    assert shell_class
    click.echo(shell_class(context.find_root().command, {}, "stoker", "_STOKER_COMPLETE").source())
