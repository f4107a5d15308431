"""Proves that a GPU stores and computes correctly.

This package is also mounted into an image that has ROCm, Python 3.9 and no Stoker, and runs there as
`python3 -m canary`. So it uses only the standard library, and imports its own modules by relative names.
"""
