"""The worker: the process that runs the steps of one job."""
