"""Draws conclusions from stored results, by statistics. Nothing here reads a file or the store.

- `failures` attributes test failures to a commit, a flaky test or bad hardware, for `stoker blame` and `stoker sweep`.
- `benchmarks` finds the commits that changed a benchmark, for `stoker bench`.
- `suspicious` finds passing jobs whose reports show failed or missing tests.

NumPy is slow to import, so code outside this package imports the modules that use it late. `suspicious` and the failure
findings and rates do not use it.
"""
