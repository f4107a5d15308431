"""Queries that need heavy computing or a GPU driver. Each runs in a worker process, and its result is cached."""
