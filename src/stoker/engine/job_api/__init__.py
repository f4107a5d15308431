"""The engine's side of the job API, through which a worker gets source, artifacts, caches and credentials."""
