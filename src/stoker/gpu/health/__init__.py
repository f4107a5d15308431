"""GPU health: the checks before and after a job, monitoring while it runs, and quarantine."""
