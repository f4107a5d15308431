"""Stored runs, jobs and steps, with their logs, artifacts and GPU telemetry."""
