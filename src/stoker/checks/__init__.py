"""Finds likely mistakes in workflows and actions that are valid enough to load.

    rules/       the rules, one subject to a module
    analysis/    works out, without a run, which legs a workflow has and what their expressions give
    shell/       follows the exit status of tests through the scripts of `run` steps
    obstacles/   finds what will stop a job on a given machine, for `stoker plan`

`review` runs the rules, `reporting` and `suppression` turn their findings into warnings, and `formats` exports them.
"""
