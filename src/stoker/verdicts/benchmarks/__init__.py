"""Finds where benchmarks got better or worse, and whether a commit or the environment did it.

`series` arranges the samples, and `noise` and `change_points` fit a model to each series. `steps` gathers the steps of
all series by commit, and `incidents` decides their causes, with the help of `diffs`. `analysis` builds the report whose
types are in `changes`. `compare` tests one commit against another.
"""
