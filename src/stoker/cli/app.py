"""The root command. It imports each subcommand only when used, and turns errors into exit statuses."""

import importlib
import io
import sys
from contextlib import suppress
from itertools import takewhile

import click

from stoker import __version__
from stoker.cli.command_table import COMMANDS, SECTIONS
from stoker.cli.terminal import output
from stoker.errors import StokerError, describe_bug, suggest


class _LazyGroup(click.Group):
    """A group that imports a subcommand's module on first use, and lists the subcommands in sections."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:  # the shell is completing
                return click.Command(cmd_name)
            raise StokerError(f"there is no command '{cmd_name}'", suggest(cmd_name, COMMANDS))
        location, *examples = COMMANDS[cmd_name]
        module, _, name = location.partition(":")
        command: click.Command = getattr(importlib.import_module(f"stoker.cli.{module}"), name)
        command.epilog = "\n".join(
            ["\b\nExamples:", *(f"  stoker {cmd_name} {example}".rstrip() for example in examples)]
        )
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{name:10}", self.get_command(ctx, name).get_short_help_str(95)) for name in names]
                )


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="stoker")
def stoker() -> None:
    """Run GitHub Actions workflows on the GPUs you have.

    \b
    Exit status: 0 passed; 1 a run failed, or a report has findings; 2 bad usage,
    configuration or workflow; 3 the machine's fault; 130 interrupted.
    """


def _dispatch(arguments: list[str], fork_server: object) -> int:
    """Run the command line, print any error, and return the exit status."""
    try:
        for argument in arguments:
            argument.encode()
        return int(stoker.main(arguments, "stoker", standalone_mode=False, obj=fork_server) or 0)
    except UnicodeEncodeError as error:
        problem = StokerError(
            f"a name or an argument is not UTF-8 text: {error.reason}", "rename it, or check the locale"
        )
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        problem = StokerError(
            error.format_message(), f"see '{error.ctx.command_path if error.ctx else 'stoker'} --help'"
        )
    except click.Abort:
        return 130
    except StokerError as error:
        problem = error
    except OSError as error:
        problem = StokerError(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        problem.status = 3
    except Exception as error:
        sys.excepthook(*sys.exc_info())
        problem = StokerError(describe_bug(error))
        problem.status = 1
    output.print_error(problem)
    own_arguments = takewhile(lambda argument: argument != "--", arguments)
    if "--json" in own_arguments and arguments[0] != "exec":
        with suppress(StokerError):
            output.print_json_error(problem)
    return problem.status


def invoke(arguments: list[str], fork_server: object) -> int:
    """Run the command line and return its exit status. Commands that start jobs receive `fork_server`."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    status = _dispatch(arguments, fork_server)
    with suppress(OSError):
        sys.stdout.flush()
    return status
