"""Parses workflows into frozen values with positions, and evaluates triggers, matrices and plans. It does no I/O."""
