"""The line of a log that matters, its kind, and the signature that groups it."""

from textwrap import dedent

import pytest

from stoker.config.files import parse
from stoker.errors import StokerError
from stoker.verdicts.logs.failures import FailedStep, describe_failure
from stoker.verdicts.logs.matcher import find_failure
from stoker.verdicts.logs.rules import Rule, RuleSet, built_in
from stoker.verdicts.logs.setup import sets_up

ENDED = "##[error]Process completed with exit code 1."
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
REFUSED = "ConnectionRefusedError: [Errno 111] Connection refused"
PYTEST = """
    ===== FAILURES =====
    _____ test_a _____
    >   fetch("No space left on device")
    E   {first}
    ----- Captured stdout call -----
    E   MemoryError
    _____ test_b[1] _____
    E   KeyError: 'handled'
    During handling of the above exception, another exception occurred:
    E   {second}
    ===== 2 failed, 3 passed in 0.51s =====
    make: *** [Makefile:2: test] Error 1
"""


def describe(log, messages=None, name="Test", **more):
    step = FailedStep(2, name, [*dedent(log).strip("\n").split("\n"), ENDED])
    return describe_failure(step, messages or {}, RuleSet(), **more)


@pytest.mark.parametrize(
    ("log", "kind", "number"),
    [
        (f"10%\r90%\r\x1b[31m[rank1]: {OUT_OF_MEMORY}\x1b[0m\r", "gpu-memory", 1),
        (
            f"{OUT_OF_MEMORY}\nRuntimeError: [gloo] Connection closed by peer\nChildFailedError:",
            "gpu-memory",
            1,
        ),
        (
            "a.cu(3): error: no 'x'\nb.cu(9): error: no 'y'\n" + "[5/9] Building\n" * 500 + "ninja: build stopped",
            "compile",
            1,
        ),
        ("a.c:1:1: fatal error: error writing to /tmp/a.s: No space left on device", "disk", 1),
        ("a.c:1:10: fatal error: nccl.h: No such file or directory", "missing-tool", 1),
        (f"{REFUSED}\nThe above exception was the direct cause of the following exception:\nOSError: no", "network", 1),
        ("Memory access fault by GPU node-2\na.sh: line 1: 7 Aborted (core dumped) ./a", "gpu-fault", 1),
        ("WARNING: Retrying (Retry(total=0, read=None))\nERROR: No matching distribution found for a", "network", 1),
        ("WARNING: Retrying (Retry(total=4, read=None))\nERROR: No matching distribution found for a", "dependency", 2),
        (PYTEST.format(first=REFUSED, second="assert 'CUDA out of memory' == ''"), "assertion", 10),
        (PYTEST.format(first=OUT_OF_MEMORY, second=REFUSED), "gpu-memory", 4),
        (f"{REFUSED}\nDuring handling of the above exception:\n  raise OSError('no')\nOSError: no", "network", 1),
        ("[ RUN  ] A.b\na.cc:2: Failure\n[  FAILED  ] A.b\n[ RUN  ] A.c\nMemoryError\n[  OK ] A.c", "assertion", 2),
        ("AssertionError: 'CUDA out of memory' != ''\n- CUDA out of memory\n+ ", "assertion", 1),
        ("tuning\n##[error]Process completed with exit code 124.", "timeout", 2),
        ('  File "/lib/socket.py", line 7, in readinto\n    recv()\nTimeoutError: timed out', "network", 3),
        ('  File "/src/pool.py", line 7, in wait\n    wait()\nTimeoutError: timed out', "", 3),
        ("ImportError: cannot import name 'a' from 'ours' (/work/src/ours.py)", "", 1),
        # Errors that did not end the step, or that are only quoted
        (f"{OUT_OF_MEMORY}\nValueError: the loss is nan", "", 2),
        (f"{OUT_OF_MEMORY}; retrying with half the batch\nthe loss is too high", "", 2),
        (f"{OUT_OF_MEMORY}\n" + "step done\n" * 50, "", 51),
        (f"{REFUSED}\nSuccessfully installed a-1.0\nerror: no such option", "", 3),
        (f"{REFUSED}\n3 passed in 0.1s\ncoverage is too low", "", 3),
        ("probe.c:1:1: error: no 'half'\n" + "case done\n" * 9, "", 10),
        ("KeyError: 'No space left on device'", "", 1),
        ("a.sh: line 1: ccache: command not found\nthe files differ", "", 2),
        ("curl: (7) Couldn't connect to server\nthe files differ", "", 2),
        ("+ grep 'CUDA out of memory' log\ntest_a.py::test[CUDA out of memory] PASSED", "", 2),
        ("curl: (7) Couldn't connect to server\ncurl: (22) The requested URL returned error: 404", "", 2),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_the_line_that_matters(log, kind, number):
    failure = describe(log)
    assert (failure.kind, failure.line_number) == (kind, number)
    assert failure.line.isprintable()


def test_the_later_steps_of_a_composite_action_are_left_out():
    found = find_failure(["##[command]one", "sh: 1: nvcc: not found", ENDED, "##[command]two", "cleaning up"])
    assert (found.kind, found.number) == ("missing-tool", 2)


def test_every_rule_names_a_known_kind():
    assert {rule.kind for rule in built_in().rules} - {""} == set(built_in().kinds)


def test_an_infrastructure_error_counts_only_if_nothing_else_failed():
    assert describe(REFUSED).infrastructure
    assert describe(PYTEST.format(first=REFUSED, second=REFUSED)).infrastructure
    assert not describe(PYTEST.format(first=REFUSED, second="TypeError: no")).infrastructure
    assert not describe(f"FAIL: test_sum\nAssertionError: 2 != 3\n{REFUSED}").infrastructure
    assert not describe(REFUSED, {"test_sum": "assert 2 == 3"}).infrastructure
    hung = describe(REFUSED, timed_out=True)
    assert (hung.kind, hung.infrastructure) == ("timeout", False)


def test_a_report_explains_what_the_log_does_not():
    failure = describe("3 tests failed", {"test_a": f"{REFUSED}\nraise MemoryError", "test_b": OUT_OF_MEMORY})
    assert (failure.kind, failure.line_number, failure.tests) == ("gpu-memory", 0, ("test_b", "test_a"))


def test_signatures_leave_out_what_varies():
    def same(first, second):
        return describe(first).signature == describe(second).signature

    assert same(OUT_OF_MEMORY, f"[rank3]: {OUT_OF_MEMORY.replace('2.00 GiB', '512 MiB')}")
    assert same("OSError: /tmp/tmpa_x/a.bin at 0x7fab is bad", "OSError: /work/b.bin at 0x55ee is bad")
    assert not same("ModuleNotFoundError: No module named 'a'", "ModuleNotFoundError: No module named 'b'")
    assert not same("make: /opt/nvcc: Command not found", "make: /opt/hipcc: Command not found")
    assert len({describe("", {test: "assert 1 == 2"}).signature for test in ("a[1]", "a[x]", "b")}) == 2
    assert describe("").signature == ""
    assert not same("FileNotFoundError: 'data/main.npy'", "FileNotFoundError: 'golden/new.npy'")
    assert same("OSError: out/tmpab_cdefg/a.bin is bad", "OSError: out/tmpzyxwvuts/a.bin is bad")


def test_a_bare_exception_is_the_same_only_in_the_same_place():
    def signature(job, source, error="AssertionError"):
        lines = ['  File "/work/a.py", line 3, in main', f"    assert {source}", error, ENDED]
        return describe_failure(FailedStep(1, "Test", lines, job=job), {}, RuleSet()).signature

    assert len({signature(*place) for place in (("a", "x"), ("a", "x"), ("a", "y"), ("b", "x"))}) == 3
    assert signature("a", "x", "AssertionError: no tile") == signature("b", "y", "AssertionError: no tile")


def test_a_set_up_step_is_known_by_its_name():
    assert all(map(sets_up, ["Run actions/checkout@v4", "Run pip install .[test]", "Install test tools", "Build"]))
    assert not any(map(sets_up, ["Build and test", "Run pytest tests/build", "Install and test", "Run ./train.sh", ""]))
    assert "Fix the step 'Install'" in describe("no", name="Install").advice
    assert not describe(PYTEST.format(first="TypeError: a", second="TypeError: b"), name="Install").advice


def test_a_projects_rules_come_first_and_cannot_hang():
    own = {
        "slow": Rule(("(a|aa)+$",), "slow"),
        "noise": Rule(("telemetry",), ignore=True),
        "licence": Rule(("licence server",), "licence-server", infrastructure=True),
    }
    rules = RuleSet(own)
    log = ["the licence server: Connection refused", f"{REFUSED} (telemetry)", *["a" * 99 + "!"] * 9, "x" * 10**7]
    failure = describe_failure(FailedStep(1, "Test", log), {}, rules)
    assert (failure.kind, failure.title, failure.infrastructure) == ("licence-server", "licence server", True)
    assert rules.too_slow == ["slow"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[log_rules.a]\npattern = 'a('", "stoker.toml:2: 'pattern' in [log_rules.a] is not a regular expression"),
        ("[log_rules.a]\npattern = 'a|'", "matches even an empty line"),
        ("[log_rules.a]\nkind = 'network'", "[log_rules.a] lacks 'pattern'"),
        ("[log_rules.a]\npattern = 'a'\ninfrastucture = true", "did you mean 'infrastructure'"),
        ("[[log_rules]]\npattern = 'a'", "write it as [log_rules.NAME]"),
    ],
)
def test_a_bad_rule_is_named(text, message):
    with pytest.raises(StokerError) as error:
        parse("stoker.toml", text)
    assert message in str(error.value)
