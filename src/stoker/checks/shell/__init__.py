"""Parses shell scripts, recognises test commands in them, and follows their exit status."""
