"""Background tasks of the service: retention, auto-quarantine, and restarting a task that fails."""
