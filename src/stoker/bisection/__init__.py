"""Finds the cause of a failure or a slowdown by running its job at other commits.

`driver` starts the tries on an engine, whether that of `stoker bisect` or of the service. What to try is decided in
`stoker.verdicts.bisection`.
"""
