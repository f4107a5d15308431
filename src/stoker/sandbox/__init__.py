"""Gives a job on the host a machine of its own, made from Linux namespaces."""
