"""Draws conclusions from results, by statistics and by rules. It does not use the store.

- `failures` attributes test failures to a commit, a flaky test or bad hardware, for `stoker blame` and `stoker sweep`.
- `logs` finds the line of a failed job's log that matters, and classifies it by rules.
- `benchmarks` finds the commits that changed a benchmark, for `stoker bench`.
- `bisection` decides which commit `stoker bisect` tries next, and what its tries show.
- `suspicious_passes` finds passing jobs whose reports show failed or missing tests.

NumPy is slow to import, so other packages import the modules that use it late. `suspicious_passes`, `commands`,
`explanations` and `failures.findings` do not use it.
"""
