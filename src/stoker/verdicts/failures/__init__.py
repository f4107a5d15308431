"""Attributes test failures to a commit, a flaky test or bad hardware.

`blame` runs the analysis, in this order:

1. `tables` turns the history into arrays.
2. `trials`, `bayes_factors` and `hardware_search` find bad machines and GPUs, which `hardware_findings` describes.
3. `streaks` finds the failures that a commit caused, which `breakages` describes and `commits` groups.
4. `flaky` finds flaky tests among the failures that remain.

`causes` applies the analysis to one failed job, and `sweeps` to one sweep. `verdict` weighs that against the job's log,
its environment and its base branch. `findings` holds the types of the results, and `commands` what they suggest.
A place is a machine together with the physical GPUs that a job used in it.
"""
