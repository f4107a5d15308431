"""Stoker's client for GitHub's REST API, its credentials, and the import of a repository's history."""
