"""The step loop, and the state of a step while it runs."""
