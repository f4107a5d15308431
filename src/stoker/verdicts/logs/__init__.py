"""Finds the line of a failed step's log that matters, says what kind of failure it shows, and groups like failures.

`rules.toml` holds the kinds and the rules, and `rules` loads them. `lines` cleans a log, `pytest_output` reads the
failures in pytest's report, and `matcher` chooses the line. `failures` describes a failed job from that line, `setup`
knows the steps that set a job up, `intermittence` knows the failures that are worth a sweep, and `groups` finds the
jobs that failed in the same way.
"""
