"""The limits that a supervisor enforces on a worker: time, log size and disk space."""
