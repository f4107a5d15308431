"""Finds likely mistakes in workflows and actions that are valid enough to load.

    rules/       the rules, one subject to a module
    analysis/    works out, without a run, which legs a workflow has and what their expressions give
    shell/       parses the scripts of `run` steps

`review` runs the rules, `reporting` and `suppression` turn their findings into warnings, and `formats` exports them.
"""
