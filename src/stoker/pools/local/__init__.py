"""The pool `local`, which runs jobs on this machine."""
