"""Turns a local working tree into runs: finds its workflows, builds an event, and decides which are triggered."""
