"""Recognises test commands in shell scripts, and follows their exit status."""
