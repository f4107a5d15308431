"""Holds the GPUs and the workspace of a job or a command, enforces its deadline, and cleans up after it."""
