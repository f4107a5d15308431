"""Divides a list of items, such as test files, by the time that each takes: `stoker split` and `stoker parallel`.

Both commands also run inside jobs, where there is no store, and only the libraries that `remote_install.bundle` packs.
"""
