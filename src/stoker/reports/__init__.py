"""Reads files of test and benchmark results into the types of `stoker.results`. It draws no conclusions from them.

`detection` recognises a report, `readers` reads one with a reader from `formats`, `archives` does both inside a zip
file, and `duplicates` drops what a job reported twice. `history_file` reads the whole history that `--from` names.
"""
