"""A step's output: its log, its workflow commands and the problem matchers."""
