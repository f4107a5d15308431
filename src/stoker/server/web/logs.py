"""A step's log as HTML: stretches of lines, with gaps between them that are filled on demand."""

import re
from collections.abc import Iterator
from itertools import islice

from markupsafe import Markup
from msgspec import Struct

from stoker.server.web.ansi import to_html
from stoker.store.history.log_search import Lines
from stoker.wording import plain

STRETCH = 1000
_LONGEST = 10_000
_MARKER = re.compile(r"^##\[(group|endgroup|error|warning|notice|debug|command)\]", re.M)
_LABELS = {"error": "Error: ", "warning": "Warning: ", "notice": "Notice: ", "debug": "Debug: "}


class Gap(Struct, frozen=True):
    first: int
    last: int


class Hit(Struct, frozen=True):
    line: int
    before: str
    found: str
    after: str


def _text(data: bytes) -> tuple[str, Markup]:
    """A line's kind, and its HTML."""
    text = data[:_LONGEST].decode(errors="replace")
    kind = marker[1] if (marker := _MARKER.match(text)) else ""
    html = to_html(_LABELS.get(kind, "") + text[marker.end() if marker else 0 :])
    if len(data) > _LONGEST:
        html += Markup('<i class="cut"> … the raw log has {:,} more bytes</i>').format(len(data) - _LONGEST)
    return kind, html


def excerpt(data: bytes) -> Markup:
    lines = map(_text, data.split(b"\n")[:-1])
    return Markup("").join(Markup('<div class="line {}"><span>{}</span></div>').format(*line) for line in lines)


def _line(job: int, step: int, number: int, data: bytes) -> tuple[str, str]:
    kind, html = _text(data)
    tag, name = "summary" if kind == "group" else "div", f"L{step}-{number}"
    link = f'<a href="/jobs/{job}?step={step}&amp;line={number}#{name}" tabindex="-1">{number}</a>'
    return kind, f'<{tag} class="line {kind}" id="{name}">{link}<span>{html}</span></{tag}>'


def _stretch(job: int, step: int, first: int, lines: list[bytes], wanted: int | None) -> Markup:
    """A group is folded, unless it holds an error or the line that is wanted, or its end is not in sight."""
    parts: list[str] = []
    opening, matters = None, False
    for number, data in enumerate(lines, first):
        kind, html = _line(job, step, number, data)
        if opening is not None and kind in ("group", "endgroup"):
            parts[opening] = f'<details class="fold"{" open" * matters}>'
            parts.append(html * (kind == "endgroup") + "</details>")
            opening = None
            if kind == "endgroup":
                continue
        if kind == "group":
            opening, matters = len(parts), False
            parts.append('<details class="fold unended" open>')
        matters |= kind == "error" or number == wanted
        parts.append(html)
    return Markup("".join(parts) + "</details>" * (opening is not None))


def fill(job: int, step: int, lines: Lines, gap: Gap, start: int | None, wanted: int | None) -> list[Gap | Markup]:
    """What takes the place of `gap`: lines from `start`, or around the one that is `wanted`, or else its last."""
    if gap.first > (last := min(gap.last, lines.count)):
        return []
    if wanted:
        start = lines.start_of_tail(min(wanted, last), STRETCH // 2)
    start = min(max(start or lines.start_of_tail(last, STRETCH), gap.first), last)
    found = lines.read(start, min(last, start + STRETCH - 1))
    parts: list[Gap | Markup] = [Gap(gap.first, start - 1), _stretch(job, step, start, found, wanted)]
    parts.append(Gap(start + len(found), last))
    return [part for part in parts if not isinstance(part, Gap) or part.first <= part.last]


def _as_shown(lines: str) -> str:
    """The text that the page shows of these lines: a label in place of a marker, and no terminal escapes."""
    if "##[" in lines:
        lines = _MARKER.sub(lambda marker: _LABELS.get(marker[1], ""), lines)
    return lines if lines.replace("\n", "").isprintable() else plain(lines)


def hits(lines: Lines, text: str, most: int) -> Iterator[Hit]:
    for number, line in islice(lines.search(text, _as_shown), most):
        start, end = place.span() if (place := re.search(re.escape(text), line, re.I)) else (0, 0)
        yield Hit(number, "…" * (start > 80) + line[max(0, start - 80) : start], line[start:end], line[end : end + 200])
