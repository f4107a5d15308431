"""Runs one of GitHub's own runners for one job, in place of Stoker's own steps."""
