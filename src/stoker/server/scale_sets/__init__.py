"""Starts GitHub's own runners on demand, for the jobs that wait in a scale set."""
