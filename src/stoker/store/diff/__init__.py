"""Compares two runs, for `stoker diff` and the pages."""
