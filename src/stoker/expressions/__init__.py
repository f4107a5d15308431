"""The `${{ }}` expression language: its parser, evaluator and functions. This package does no I/O."""
