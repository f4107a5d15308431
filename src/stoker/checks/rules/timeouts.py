"""Finds timeouts that are missing, or that can never be reached."""

from stoker.checks.analysis.legs import AnalyzedLeg, runnable_steps
from stoker.checks.analysis.runners import RunnerResolver
from stoker.checks.findings import Findings, RuleFinding
from stoker.workflow.model import JobDefinition, ScriptStep

DEFAULT_MINUTES = 360


def _limits_every_script(job: JobDefinition) -> bool:
    scripts = [step for step in job.steps if isinstance(step.body, ScriptStep)]
    return all(step.timeout for step in scripts or job.steps)


def check(legs: list[AnalyzedLeg], hardware: RunnerResolver) -> Findings:
    for leg in legs:
        job = leg.job
        if not job.timeout_minutes and not _limits_every_script(job) and (runner := hardware.describe_gpu_runner(leg)):
            yield RuleFinding(
                "gpu-job-without-timeout",
                leg.workflow.file,
                job.at,
                f"'{job.id}' runs on {runner} with no timeout, so a hung kernel holds its GPUs for six hours",
                "set the job's 'timeout-minutes' to about twice its usual time",
            )
    for leg, step, _ in runnable_steps(legs, lambda step: step.timeout):
        assert step.timeout
        own = leg.value(step.timeout, step)
        limit = leg.value(leg.job.timeout_minutes) if leg.job.timeout_minutes else DEFAULT_MINUTES
        if type(own) in (int, float) and type(limit) in (int, float) and own > limit > 0:
            yield RuleFinding(
                "step-timeout-exceeds-job",
                leg.workflow.file,
                step.timeout.at,
                f"the step may take {own:g} minutes, but '{leg.job.id}' is cancelled after {limit:g}"
                f"{'' if leg.job.timeout_minutes else ' by default'}, so the steps after it do not run",
                "raise the job's 'timeout-minutes', or lower the step's",
            )
