"""What an anonymous viewer may know of a bisection."""

from msgspec.structs import replace

from stoker.store.history.queries import PublicScope
from stoker.store.results.bisections import BisectionRecord, Verdict

_SENTENCES: dict[Verdict, str] = {
    "environment": "The environment is at fault, not a commit.",
    "flaky": "No commit is at fault: the result varies from try to try.",
    "unsure": "The tries did not settle the cause.",
}


def as_seen_by(public: PublicScope | None, bisection: BisectionRecord) -> BisectionRecord | None:
    """Return the bisection as that viewer sees it, or None if it was started by hand or in a private repository.

    A verdict that names no commit may quote recorded environments and private results, so its sentence is replaced.
    """
    if not public:
        return bisection
    if not bisection.served or bisection.project not in public.projects:
        return None
    if not (result := bisection.result):
        return bisection
    sentence = _SENTENCES.get(result.verdict, result.sentence)
    return replace(bisection, result=replace(result, sentence=sentence, environment=()))
