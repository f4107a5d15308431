"""Backups, retention and repair."""
