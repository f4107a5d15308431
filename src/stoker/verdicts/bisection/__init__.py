"""Decides which commit a bisection tries next, and what its tries show. No I/O.

`search` holds the strategy. It asks one of two models what to believe: `failures` for a job or a test, and `slowdowns`
for a benchmark.
"""
