"""Executors: where a job's steps run. That is the host, a container, or an isolated container for a fork's job."""
