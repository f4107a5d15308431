"""The cache and artifact services that actions call through GitHub's toolkit. A worker serves them to its own job."""
