"""Recognises reports by their names and first bytes. Every job imports this module, so it imports no reader."""

import re

from stoker.reports.formats.registry import FILE_FORMATS, FileHead

HEAD_BYTES = 16 * 1024
"""The number of bytes at the start of a file by which it is recognised."""

THIRD_PARTY_FOLDERS = frozenset(".git .hg __pycache__ node_modules site-packages dist-packages".split())
"""Folders whose files came with someone else's package, and so are not the job's reports."""

_IGNORED_SUFFIXES = frozenset(
    """a bc bin bz2 c cc cl cmake comp cpp css cu cubin cuh cxx d deb dll dylib exe f f90 fatbin gcda gcno gguf gif
    go gz h h5 hh hip hpp hsaco htm html hxx inc inl ipynb jar java jpeg jpg js ll make md metal mlir ninja npy
    npz o obj onnx parquet pdf png proto pt pth ptx py pyc pyi pyx rpm rs rst s safetensors sh so spv svg tar td
    tgz toml ts tsx whl xz yaml yml zip zst""".split()
)
_NAMED_AS_REPORT = r"(?i)(junit|test[-_.]?(report|result))[^/]*\.(xml|jsonl?)$"


def may_be_report(name: str) -> bool:
    """Return whether a file is worth opening. Source code, object files, images and archives are not."""
    _, dot, suffix = name.rpartition(".")
    return not dot or suffix.lower() not in _IGNORED_SUFFIXES


def detect_format(head: bytes, name: str) -> str | None:
    """Return the key in `FILE_FORMATS` for a file that starts with `head`, or None if it is not a report.

    An empty file that is named like a report gives "empty".
    """
    head = head.removeprefix(b"\xef\xbb\xbf")
    if not head.strip():
        return "empty" if re.search(_NAMED_AS_REPORT, name) else None
    if b"\0" in head[:512]:
        return None
    file_head = FileHead(head)
    for key, file_format in FILE_FORMATS.items():
        if file_format.matches(file_head):
            return key
    return None
