"""Turns logs, summaries, jobs and results into HTML, or into the values that the templates draw."""
