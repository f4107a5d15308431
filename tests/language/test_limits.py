"""Input past a stated limit is refused, with the limit named. Each of these would otherwise take minutes or more."""

import pytest
from support.review import flow, job, review

from stoker.masking.masker import Masker
from stoker.worker.output.commands import CommandProcessor, StepEffects
from stoker.worker.output.step_log import StepLog
from stoker.workflow.diagnostics import InvalidFileError

STEPS = "on: push\njobs:\n a:\n  runs-on: x\n  steps:\n"
SIXTEEN = {axis: list(range(16)) for axis in "abcd"}


def with_matrix(**matrix):
    return flow(a=job(strategy={"matrix": matrix}))


@pytest.mark.parametrize(
    ("workflow", "words"),
    [
        (f"{STEPS}  - run: &s {'${{github.sha}}' * 1000}\n" + "  - run: *s\n" * 12_000, "5 MiB of text"),
        (STEPS + "  " + "- " * 100_000, "50 levels"),
        (with_matrix(a=list(range(257))), "more than 256 jobs"),
        (with_matrix(**{f"k{n}": [1, 2] for n in range(99)}), "over a trillion combinations; the limit is 256"),
        (with_matrix(**SIXTEEN, exclude=[{"a": n} for n in range(1, 1000)]), "more than 256 jobs"),
        (with_matrix(a=[1], include=[{"b": 1}] * 1025), "1,025 entries"),
        (flow(a=job("${{ " + "a" * 30_000 + " }}")), "21,000 characters"),
        (flow(a=job("${{ " + "(" * 9000 + " }}")), "50 levels"),
        (flow({"push": {"paths": ["[" * 100_000]}}, a=job()), "1,024 characters"),
        (flow({"push": {"paths": ["[" + "a-a" * 50 + "\\]"]}}, a=job()), "closing ']'"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_a_workflow_past_a_limit_is_refused(workflow, words):
    with pytest.raises(InvalidFileError, match=words):
        review(workflow)


def test_a_file_stops_being_read_after_a_hundred_errors():
    with pytest.raises(InvalidFileError) as caught:
        review(flow(a=job(**{f"k{n}": 1 for n in range(5000)})))
    assert len(caught.value.problems) == 100


def test_a_line_of_unfinished_commands_is_plain_text():
    log = StepLog(1, Masker(), lambda _: None)
    assert not CommandProcessor(log, StepEffects(), False, {}).handle("##[a " * 200_000)
