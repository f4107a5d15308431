"""The commands that collect and analyze test and benchmark results."""
