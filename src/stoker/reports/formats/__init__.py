"""A reader for each report format, and the tables in `registry` that list them.

To add a format:

1. Write a reader in a module of this package. It passes what it finds to a `ReportBuilder`, which masks secrets and
   applies the limits. It raises `BadReportError` if it cannot go on, and reads in pieces, since a file may be 1 GiB.
2. Add an entry to one table in `registry`:
   - `ROW_FORMATS`, if the tool prints a table. Give the columns that identify it. JSON Lines, JSON arrays and CSV are
     then parsed for you, and the reader gets the rows. See `llama.read_hrx_rows`.
   - `FILE_FORMATS` otherwise. Give a function that recognises the start of the file. The reader gets the open file, and
     sets `builder.report.format`. See `microbenchmarks.read_pytest_benchmark`.
3. Add a test to `tests/results/test_formats.py`, and the format to `docs/reference/reports.md`.

Every job imports this package to look for reports, so import no reader here or in `registry`.
"""
