"""Finds where benchmarks got better or worse, and whether a commit or the environment did it.

`series` arranges the samples, and `noise` and `change_points` fit a model to each series. `significance` weighs its
steps, and `run_noise` removes what the series share. `steps` gathers the steps of all series by commit, `causes`
explains them with the help of `diffs`, and `incidents` words the findings, with those of `drivers`. `analysis` builds
the report whose types are in `changes`. `compare` tests one commit against another.
"""
