"""The commands that inspect, cancel, repeat and remove runs."""
