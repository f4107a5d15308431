"""Snapshots, mirrors, clones and diffs, all made with the `git` command."""
