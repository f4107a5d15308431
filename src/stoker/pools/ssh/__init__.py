"""A pool of hosts that are reached with the user's own `ssh`."""
