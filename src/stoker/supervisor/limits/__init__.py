"""The limits that a supervisor enforces on a worker: time, log size, disk space, CPUs and memory."""
