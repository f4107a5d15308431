"""Runs each job as a pod. The engine reaches its agent through the API server, so the cluster needs no route back."""
