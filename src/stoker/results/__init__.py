"""The data model of test and benchmark results, with plain counts, filters and naming rules over it.

`stoker.reports` reads files into these types, `stoker.store.results` stores them, and `stoker.verdicts` draws
conclusions from them. This package imports none of those.
"""
