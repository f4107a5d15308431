"""Renders a step's log as HTML: chunks of lines, with gaps between them that are filled on demand."""

import re
from collections.abc import Sequence

from markupsafe import Markup
from msgspec import Struct

from stoker.protocol.events import Annotation
from stoker.server.web.views.ansi import to_html
from stoker.store.history.log_search import LineIndex, find_lines
from stoker.wording import strip_escapes

_CHUNK_LINES = 1000
_MAX_LINE_BYTES = 10_000
_MAX_MARKED_LINES = 200
_MARKER = re.compile(r"^##\[(group|endgroup|error|warning|notice|debug|command)\]", re.M)
_LABELS = {"error": "Error: ", "warning": "Warning: ", "notice": "Notice: ", "debug": "Debug: "}


class Gap(Struct, frozen=True):
    """A range of lines that is not shown yet."""

    first: int
    last: int


class SearchHit(Struct, frozen=True):
    """A line that matches a search, split around the match."""

    line: int
    before: str
    found: str
    after: str


def _render_text(data: bytes) -> tuple[str, Markup]:
    """Return a line's kind, from its marker, and its HTML."""
    text = data[:_MAX_LINE_BYTES].decode(errors="replace")
    marker = _MARKER.match(text)
    kind = marker[1] if marker else ""
    html = to_html(_LABELS.get(kind, "") + text[marker.end() if marker else 0 :])
    if len(data) > _MAX_LINE_BYTES:
        html += Markup('<i class="cut"> … the raw log has {:,} more bytes</i>').format(len(data) - _MAX_LINE_BYTES)
    return kind, html


def render_excerpt(data: bytes) -> Markup:
    lines = map(_render_text, data.split(b"\n")[:-1])
    return Markup("").join(Markup('<div class="line {}"><span>{}</span></div>').format(*line) for line in lines)


def render_progress(lines: LineIndex) -> Markup:
    """Render the newest frame of a progress bar that has not ended."""
    return _render_text(lines.progress)[1]


def _render_line(job: int, step: int, number: int, data: bytes) -> tuple[str, str]:
    kind, html = _render_text(data)
    tag, name = "summary" if kind == "group" else "div", f"L{step}-{number}"
    link = f'<a href="/jobs/{job}?step={step}&amp;line={number}#{name}" tabindex="-1">{number}</a>'
    return kind, f'<{tag} class="line {kind}" id="{name}">{link}<span>{html}</span></{tag}>'


def _render_chunk(job: int, step: int, first: int, lines: list[bytes], target_line: int | None) -> Markup:
    """Render consecutive lines.

    A group is folded, unless it holds an error or the target line, or its end is not here.
    """
    parts: list[str] = []
    group_start, keep_open = None, False
    for number, data in enumerate(lines, first):
        kind, html = _render_line(job, step, number, data)
        if group_start is not None and kind in ("group", "endgroup"):
            parts[group_start] = '<details class="fold" open>' if keep_open else '<details class="fold">'
            group_start = None
            if kind == "endgroup":
                parts += [html, "</details>"]
                continue
            parts.append("</details>")
        if kind == "group":
            group_start, keep_open = len(parts), False
            parts.append('<details class="fold unended" open>')
        keep_open |= kind == "error" or number == target_line
        parts.append(html)
    if group_start is not None:
        parts.append("</details>")
    return Markup("".join(parts))


def fill_gap(
    job: int, step: int, lines: LineIndex, gap: Gap, start: int | None, target_line: int | None
) -> list[Gap | Markup]:
    """Return a chunk of the lines in `gap`, with the gaps that are left before and after it.

    The chunk lies around `target_line`, or else begins at `start`, or else ends where the gap ends.
    """
    if gap.first > (last := min(gap.last, lines.count)):
        return []
    if target_line:
        start = lines.start_of_tail(min(target_line, last), _CHUNK_LINES // 2)
    start = min(max(start or lines.start_of_tail(last, _CHUNK_LINES), gap.first), last)
    found = lines.read(start, min(last, start + _CHUNK_LINES - 1))
    parts: list[Gap | Markup] = [Gap(gap.first, start - 1), _render_chunk(job, step, start, found, target_line)]
    parts.append(Gap(start + len(found), last))
    return [part for part in parts if not isinstance(part, Gap) or part.first <= part.last]


def _visible_text(lines: str) -> str:
    """Return the text that the page shows of these lines: labels in place of markers, and no terminal escapes."""
    if "##[" in lines:
        lines = _MARKER.sub(lambda marker: _LABELS.get(marker[1], ""), lines)
    return lines if lines.replace("\n", "").isprintable() else strip_escapes(lines)


def search_log(lines: LineIndex, text: str) -> Sequence[int]:
    """Return the numbers of the lines in which the page shows `text`."""
    return find_lines(lines, text, _visible_text)


def describe_hit(lines: LineIndex, number: int, text: str) -> SearchHit:
    line = _visible_text(b"".join(lines.read(number, number)).decode(errors="replace"))
    match = re.search(re.escape(text), line, re.I)
    start, end = match.span() if match else (0, 0)
    before = "…" + line[start - 80 : start] if start > 80 else line[:start]
    return SearchHit(number, before, line[start:end], line[end : end + 200])


def line_of_annotation(lines: LineIndex, annotation: Annotation, earlier: Sequence[Annotation]) -> int | None:
    """Return the number of the line that made an annotation, if the log has one. `earlier` are the job's before it.

    Each annotation of a step leaves one line with its level's marker, in the same order. Other lines may have that
    marker too, so one that holds the message is preferred. A problem matcher's message may be on another line.
    """
    marker = f"##[{annotation.level}]".encode()
    marked = {
        number: lines.read(number, number)[0] for number in find_lines(lines, marker.decode())[:_MAX_MARKED_LINES]
    }
    numbers = [number for number, line in marked.items() if line.startswith(marker)]
    position = sum((other.step, other.level) == (annotation.step, annotation.level) for other in earlier)
    message = annotation.message.partition("\n")[0].encode()
    with_message = (number for number in numbers[position:] + numbers[:position] if message in marked[number])
    return next(with_message, numbers[position] if numbers[position:] else None)
