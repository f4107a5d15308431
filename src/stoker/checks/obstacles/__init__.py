"""Finds what will stop a job on a given machine. `search.find_obstacles` is the way in."""
