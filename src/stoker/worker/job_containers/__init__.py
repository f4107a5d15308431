"""The containers that a workflow declares: the job's own, its services, and those of Docker actions."""
