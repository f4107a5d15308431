"""Drives runs: decides which jobs run next, launches them in pools, and stores what they report."""
