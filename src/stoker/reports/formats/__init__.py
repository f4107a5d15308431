"""A reader for each kind of report."""
