"""Proves that a GPU stores and computes correctly.

Apart from `launch`, this package also runs in an image that has ROCm, Python 3.9 and no Stoker. So it uses only the
standard library, and imports its own modules by relative names.
"""
