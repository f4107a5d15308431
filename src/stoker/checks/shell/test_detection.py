"""Recognises the shell commands that run tests."""

import re

from stoker.workflow.shell_calls import ASSIGNMENT
from stoker.workflow.shell_parser import Word, program

_TEST_RUNNERS = re.compile(
    r"py\.?test(?:-?3)?|unittest|ctest|tox|nox|nose2|nosetests|(?:llvm-)?lit|gtest-parallel|jest"
)
_BUILD_TOOLS = re.compile(
    r"g?make|ninja|cmake|meson|cargo|go|npm|yarn|pnpm|bazel(?:isk)?|gradlew?|mvn|dotnet|swift|hatch"
)
_TARGETS = re.compile(r"(?:unit-?)?tests?|nextest|check(?:-[\w-]+)?|test[-_][\w-]+")
_LAUNCHERS = re.compile(
    r"python[\d.]*|(?:ba|z)?sh|sudo|env|time|timeout|nice|stdbuf|xvfb-run|docker|podman|uv|poetry|conda|srun|mpirun"
    r"|mpiexec|torchrun|deepspeed|accelerate|compute-sanitizer|coverage|\$.*"
)
_NAMED_AS_TESTS = re.compile(r"(?:[\w-]+[-_])?(?:run|unit|py)?tests?(?:[-_][\w-]+)?(?:\.(?:sh|py))?", re.I)
_SUPPORT_SCRIPTS = re.compile(
    r"collect|clean|set_?up|install|report|upload|list|split|summar|parse|build|gen|prepare|download|fetch|result|merge"
    r"|select|publish|stop|teardown|env|data|log",
    re.I,
)
_NON_LAUNCHERS = frozenset(
    """echo printf cat tail head tee grep sed awk jq ls find rm cp mv ln mkdir touch chmod chown cd tar zip which type
    command [ [[ pip pip3 install uninstall apt apt-get pkill pgrep killall kill stop logs pull build git gh curl wget
    export local alias source . venv ruff mypy flake8 black""".split()
)
_INFORMATION_FLAGS = frozenset(
    "--version --help -h --collect-only --co --show-only --list --gtest_list_tests --no-run --fixtures".split()
)


def runs_no_argument(words: list[Word]) -> bool:
    """Return whether a command runs none of its arguments, as with `echo`, `cp` or `pip`."""
    return any(
        word.text in _NON_LAUNCHERS and not before.text.startswith("-") for before, word in _with_previous(words)
    )


def _with_previous(words: list[Word]) -> list[tuple[Word, Word]]:
    """Pair each word with the one before it."""
    return list(zip([Word("", 0), *words], words, strict=False))


def find_test_runner(words: list[Word]) -> Word | None:
    """Return the word that runs the tests, if any. The command may start with `docker exec`, `uv run` or the like."""
    words = [word for word in words if not ASSIGNMENT.match(word.text)]
    if not words or words[0].text == "test" or any(word.text in _INFORMATION_FLAGS for word in words):
        return None
    launched = _LAUNCHERS.fullmatch(program(words[0]))
    for index, (before, word) in enumerate(_with_previous(words)):
        name = program(word)
        is_value = before.text.startswith("--") and before.text != "--" and "=" not in before.text
        if word.text == "pip" or (word.text in _NON_LAUNCHERS and not before.text.startswith("-")):
            return None
        if _TEST_RUNNERS.fullmatch(name) and before.text not in ("--name", "--with"):
            return None if name == "ctest" and any(argument.text == "-N" for argument in words) else word
        if _BUILD_TOOLS.fullmatch(name):
            options = ("-C", "-B", "-S", "--build", "install", "build")
            targets = (argument for last, argument in _with_previous(words[index:]) if last.text not in options)
            named = any(
                _TARGETS.fullmatch(argument.text) and (name, argument.text) != ("cargo", "check")
                for argument in targets
            )
            return word if named else None
        is_file = name.endswith((".sh", ".py")) or re.search(r"^\./|(?:^|/)(?:bin|build)/", word.text)
        if is_file and (index == 0 or (launched and not is_value)) and _NAMED_AS_TESTS.fullmatch(name):
            return None if _SUPPORT_SCRIPTS.search(name) and not re.search(r"\btests?/.*test_", word.text) else word
        if name.endswith((".sh", ".py")):
            launched = None
    return None
