"""Runs `uses:` steps: built-in, JavaScript, Docker and composite actions."""
