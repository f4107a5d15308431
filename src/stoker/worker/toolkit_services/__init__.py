"""The cache and artifact services that actions call. A worker serves them to its own job, over the job API."""
