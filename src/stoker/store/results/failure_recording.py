"""Reads the log of a job that has just failed, and stores what it says."""

from collections.abc import Mapping

from msgspec.structs import replace

from stoker.config.log_rules import LogRuleConfig
from stoker.protocol.events import Annotation
from stoker.results.model import JobObservation
from stoker.store.history.records import JobRecord
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store
from stoker.verdicts.logs.failures import FailedStep, describe_failure
from stoker.verdicts.logs.lines import MAX_LINES
from stoker.verdicts.logs.rules import Rule, RuleSet


def _rules_for(project: str, configured: Mapping[str, LogRuleConfig]) -> RuleSet:
    own = {
        name: Rule((rule.pattern,), rule.kind or name, rule.title, rule.advice, rule.infrastructure, rule.ignore)
        for name, rule in configured.items()
        if rule.applies_to(project)
    }
    return RuleSet(own)


def _failed_step(store: Store, job: JobRecord) -> FailedStep:
    step = store.runs.failed_step(job)
    number, name = (step.number, step.name) if step else (0, "")
    lines = store.logs.tail(job, number, MAX_LINES).decode(errors="replace").removesuffix("\n").split("\n")
    return FailedStep(number, name, lines, store.logs.count_lines(job, number) - len(lines) + 1, job.path)


def _messages_of_failed_tests(store: Store, observation: JobObservation) -> dict[str, str]:
    failed = store.results.failed_test_numbers(observation) if store.observations.any_reports([observation]) else None
    if not failed:
        return {}
    names, messages = store.results.names(observation.project), store.results.messages(observation)
    return {names[test]: messages.get(test, "") for test in sorted(failed)}


def record_failure(store: Store, project: str, job: JobRecord, configured: Mapping[str, LogRuleConfig]) -> None:
    """Store the failure of a job whose observation has been saved."""
    observation = store.observations.find(project, source_for_job(job.id))
    if observation is None:
        return
    step, rules = _failed_step(store, job), _rules_for(project, configured)
    has_own_reason = job.machine_fault or (not step.number and not job.timed_out)
    if has_own_reason:
        step = replace(step, lines=[f"##[error]{job.reason}"], first_line_number=0)
    messages = {} if has_own_reason else _messages_of_failed_tests(store, observation)
    failure = describe_failure(step, messages, rules, job.timed_out)
    if job.machine_fault:
        failure = replace(failure, advice="")
    store.failures.save(observation, replace(failure, matrix=job.selector, flags=store.runs.get(job.run).setting_flags))
    for name in rules.too_slow:
        message = f"The pattern of [log_rules.{name}] took too long, and was left out. Avoid nested repeats in it."
        store.runs.add_annotation(job.id, Annotation(0, "warning", message))
