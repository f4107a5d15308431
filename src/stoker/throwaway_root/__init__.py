"""Gives a sandbox a `sudo` whose changes to the machine are discarded with the job."""
