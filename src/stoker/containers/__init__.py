"""Restricts Docker and Podman to one job (its GPUs, names and logins), and cleans up what the job leaves in them.

This package holds the `docker` shim that steps call, and the clean-up. The containers that a workflow declares are
created by `stoker.worker.job_containers`, on top of it.
"""
