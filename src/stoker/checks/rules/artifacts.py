"""Finds artifact uploads that are certain to be refused, after the job's work has been done."""

import re
from collections.abc import Iterator

from msgspec import Struct

from stoker.checks.analysis.legs import AnalyzedLeg, Guards, runnable_steps
from stoker.checks.analysis.symbolic import known_text, symbolic_text, varies
from stoker.checks.findings import Findings, RuleFinding
from stoker.expressions.values import Value, to_text
from stoker.workflow.model import StepDefinition, UsesStep
from stoker.workflow.nodes import Node, Position, fields

_DEFAULT_NAMES = {"actions/upload-artifact": "artifact", "actions/upload-artifact/merge": "merged-artifacts"}
_FORBIDDEN_CHARACTER = re.compile(r'["<>:|*?\r\n\\/]')
_MERGING_VERSION = re.compile(r"(?:@|#.*?\b)v[123]\b")


class _Upload(Struct, frozen=True):
    """One upload step in one leg."""

    site: AnalyzedLeg
    step: StepDefinition
    guards: Guards
    at: Position
    name: Value
    claims_name: bool
    """Whether a later upload of the same name fails, since this one neither merges nor overwrites."""


def _is_upload(step: StepDefinition) -> bool:
    return isinstance(step.body, UsesStep) and step.body.action.name in _DEFAULT_NAMES


def _find_uploads(legs: list[AnalyzedLeg]) -> Iterator[_Upload]:
    sources = {leg.workflow.file: leg.workflow.source for leg in legs}
    lines = {file: source.split("\n") for file, source in sources.items()}
    for leg, step, guards in runnable_steps(legs, _is_upload):
        assert isinstance(step.body, UsesStep)
        action = step.body.action
        given: dict[str, Node] = {key.lower(): node for key, node in fields(step.body.inputs).items()}
        name, archive, overwrite = (leg.value(given.get(key), step) for key in ("name", "archive", "overwrite"))
        if to_text(archive).lower() not in ("", "true"):  # the file's own name is used
            continue
        name = name.strip() if isinstance(name, str) else name
        # Before v4, uploads of one name were merged. A pinned commit has its version in a comment.
        merges = _MERGING_VERSION.search("".join(lines[leg.workflow.file][action.at.line - 1 : action.at.line]))
        claims = not merges and to_text(overwrite).lower() in ("", "false")
        at = given["name"].at if "name" in given else action.at
        yield _Upload(leg, step, guards, at, name if symbolic_text(name) else _DEFAULT_NAMES[action.name], claims)


def _check_name(upload: _Upload) -> Findings:
    if forbidden := _FORBIDDEN_CHARACTER.search(known_text(upload.name)):
        name = known_text(upload.name, "...")[:200]
        yield RuleFinding(
            "artifact-name-invalid",
            upload.site.workflow.file,
            upload.at,
            f"in '{upload.site.name}' the artifact is named {name!r}, and GitHub refuses "
            f"{forbidden[0]!r} in a name: the upload fails after the work is done",
            "build the name from values without it, such as a matrix key of its own or strategy.job-index",
        )


def _check_collision(upload: _Upload, earlier: list[_Upload], total: int) -> Findings:
    """Report the first earlier upload that collides. Two collide if one of them runs whenever the other does."""
    for other in earlier:
        if other.guards <= upload.guards or upload.guards <= other.guards:
            same_step = other.step is upload.step
            subject = f"'{other.site.name}' and '{upload.site.name}' both upload"
            if other.site is upload.site:
                subject = f"the step on line {other.step.at.line} has already uploaded"
            elif other.site.name == upload.site.name:
                subject = f"several legs of '{upload.site.name}' upload"
            name = known_text(upload.name, "...")[:200]
            count = f" ({total} uploads in all)" if total > 2 else ""
            yield RuleFinding(
                "artifact-name-collision",
                upload.site.workflow.file,
                upload.at,
                f"{subject} an artifact named {name!r}{count}: every upload after the first fails",
                "put every value that distinguishes the legs into the name" if same_step else "rename one of them",
            )
            return


def check(legs: list[AnalyzedLeg]) -> Findings:
    by_name: dict[str, list[_Upload]] = {}
    for upload in _find_uploads(legs):
        yield from _check_name(upload)
        if upload.claims_name:
            owner = id(upload) if varies(upload.name) else ""
            by_name.setdefault(f"{owner}{symbolic_text(upload.name)}", []).append(upload)
    for uploads in by_name.values():
        for index, upload in enumerate(uploads):
            yield from _check_collision(upload, uploads[max(0, index - 256) : index], len(uploads))
