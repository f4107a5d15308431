"""Recognises reports by their names and first bytes. Every job imports this module, so it imports no reader."""

import codecs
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
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
UNREADABLE = {
    "empty": "it is empty",
    "unmarked": "it is not UTF-8 text, and has no byte order mark to say what it is; save it as UTF-8",
}
"""What `detect_format` returns for a report that no reader can take, each with the problem."""


def may_be_report(name: str) -> bool:
    """Return whether a file is worth opening. Source code, object files, images and archives are not."""
    _, dot, suffix = name.rpartition(".")
    return not dot or suffix.lower() not in _IGNORED_SUFFIXES


def marked_encoding(head: bytes) -> str | None:
    """Return the encoding that a file states with a byte order mark."""
    return next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)


def _match(text: str, name: str) -> str | None:
    file_head = FileHead(text, name)
    return next((key for key, file_format in FILE_FORMATS.items() if file_format.matches(file_head)), None)


def detect_format(head: bytes, name: str) -> str | None:
    """Return a file's key in `FILE_FORMATS` or `UNREADABLE`, or None if it is not a report. `head` is its start."""
    text = head.decode(marked_encoding(head) or "utf-8", "replace").lstrip()
    if not text:
        return "empty" if re.search(_NAMED_AS_REPORT, name) else None
    if "\0" in text[:2]:
        return "unmarked" if _match(text.replace("\0", "").lstrip(), name) else None
    is_binary = "\0" in text[:512].partition("\n")[0] and text[0] not in "<{["
    return None if is_binary else _match(text, name)
