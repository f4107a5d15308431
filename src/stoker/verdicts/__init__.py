"""Verdicts from test results and benchmarks. Values in, values out; `history`, `rates` and `findings` need no NumPy."""
