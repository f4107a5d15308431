"""Finds the commits that made a benchmark better or worse.

`series` arranges the samples, and `noise` and `change_points` fit a model to each series. `changes` reports the changes
in a whole history, and `compare` tests one commit against another.
"""
