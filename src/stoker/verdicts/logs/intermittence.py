"""Tells whether a failure may come and go with the GPU, which is the only kind that a sweep can settle."""

import re

from stoker.results.failure import JobFailure
from stoker.results.model import JobObservation
from stoker.verdicts.logs.setup import does_work

FIX_OR_RERUN = "Read the error in its log and fix it, or run the job again if the error is temporary."
_KINDS = ("gpu-", "kernel-launch", "collective-", "crash", "timeout", "assertion")
_SIGNS = re.compile(
    r"\b(CUDA|HIP|ROCm|GPU|Xid|[NR]CCL)\b|\b(CUDA|CUBLAS|CUDNN|HIP)_(ERROR|STATUS)|\b(cuda|hip)Error"
    r"|(?i:\b(nan|inf|diverged|tolerance|accuracy|not close|(wrong|incorrect) (result|value|answer|sum|output)s?)\b)"
    r"|(?i:(?<!hash )(?<!version )\bmismatch|\b(results?|values?|outputs?) (differ|do(es)? not match))"
    r"|(?i:\b(hung|hangs|deadlock)\b|\btests? failed|\b[1-9]\d* failed)|^\W*FAIL(ED)?\b|\*\*\*Failed|panicked at"
)
"""Words for a GPU, a wrong value, a hang or a failed test."""
_LINTER_MESSAGE = re.compile(r"\S+:\d+(:\d+)?: (error: |[A-Z]+\d+ )")


def may_be_intermittent(job: JobObservation, failure: JobFailure | None, has_failed_tests: bool) -> bool:
    """Return whether a failure shows any sign of that. Without a log, only the failed step's name can rule it out."""
    if has_failed_tests:
        return True
    if failure is None:
        return not job.failed_step or does_work(job.failed_step)
    if failure.tests or failure.kind.startswith(_KINDS):
        return True
    return bool(_SIGNS.search(failure.line)) and not _LINTER_MESSAGE.match(failure.line)
