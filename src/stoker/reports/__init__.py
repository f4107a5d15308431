"""Reads the test and benchmark reports that jobs write."""
