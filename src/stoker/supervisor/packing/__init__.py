"""Measures what a job needs, and keeps it to its turn when it shares its GPUs under `pack = true`."""
