"""The built-in actions/setup-python and astral-sh/setup-uv.

Each job gets its own Python, so it cannot change the user's.
"""
