"""Renders a step's summary as HTML. A workflow wrote it, so only plain formatting is kept, and nothing is fetched."""

import re
from functools import cache, lru_cache
from html.parser import HTMLParser
from typing import TYPE_CHECKING

from markupsafe import Markup, escape

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_MAX_RENDERED = 64 * 1024
_ALLOWED_TAGS = frozenset(
    "a b blockquote br caption code dd del details div dl dt em h1 h2 h3 h4 h5 h6 hr i ins kbd li ol p pre q s samp "
    "section span strike strong sub summary sup table tbody td tfoot th thead tr tt ul var".split()
)
_VOID_TAGS = ("br", "hr")
_MAX_DEPTH = 40
_ALLOWED_CLASS = re.compile("markdown-alert(-note|-tip|-important|-warning|-caution|-title)?|task-list-item|footnotes")
_CODE_TAGS = frozenset(("code", "pre", "tt"))
_SHORTCODES = re.compile(r"(?<![\w:])(?::[\w+-]{1,60}:)+", re.ASCII)
"""One or more, such as `:tada:`, but not the middle of a name such as `std::thread::id`."""


def _link(address: str) -> str:
    is_web = re.match(r"https?://|mailto:", address, re.I)
    return f'<a href="{escape(address)}" rel="nofollow noopener noreferrer">' if is_web else "<a>"


def _to_emoji(shortcodes: re.Match[str]) -> str:
    import emoji  # slow to load

    return emoji.emojize(shortcodes[0], language="alias")


class _Sanitiser(HTMLParser):
    """Writes every tag anew, and closes all that it opened, so that nothing the parser misread can get through."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.open_tags: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = {name: value or "" for name, value in attrs}
        if tag == "img":
            self.parts.append(f"{_link(attributes.get('src', ''))}[{escape(attributes.get('alt') or 'image')}]</a>")
        elif tag == "input" and attributes.get("type") == "checkbox":
            self.parts.append(f'<input type="checkbox" disabled{" checked" if "checked" in attributes else ""}>')
        elif tag not in _ALLOWED_TAGS or len(self.open_tags) > _MAX_DEPTH:
            self.handle_data(self.get_starttag_text() or "")
        else:
            spans = ("colspan", "rowspan", "start")
            kept = "".join(
                f' {name}="{attributes[name]}"' for name in spans if re.fullmatch("[0-9]+", attributes.get(name, ""))
            )
            classes = list(filter(_ALLOWED_CLASS.fullmatch, attributes.get("class", "").split()))
            classes += re.findall("right|center", attributes.get("style", "") + attributes.get("align", ""))[:1]
            if classes:
                kept += f' class="{" ".join(classes)}"'
            if tag == "details" and "open" in attributes:
                kept += " open"
            self.parts.append(_link(attributes.get("href", "")) if tag == "a" else f"<{tag}{kept}>")
            if tag not in _VOID_TAGS:
                self.open_tags.append(tag)

    def handle_endtag(self, tag: str) -> None:
        if tag not in _ALLOWED_TAGS and tag not in ("img", "input"):
            self.handle_data(f"</{tag}>")
        while tag in self.open_tags:
            closed = self.open_tags.pop()
            self.parts.append(f"</{closed}>")
            if closed == tag:
                break

    def handle_data(self, data: str) -> None:
        is_code = not _CODE_TAGS.isdisjoint(self.open_tags)
        self.parts.append(escape(data if is_code else _SHORTCODES.sub(_to_emoji, data)))


@cache
def _markdown() -> "MarkdownIt":
    """Return a parser of GitHub's Markdown. It is slow to load, and few pages have a summary."""
    from markdown_it import MarkdownIt
    from mdit_py_plugins.gfm import gfm_plugin

    return MarkdownIt("commonmark", {"html": True}).use(gfm_plugin)


@lru_cache(maxsize=64)
def _render(text: str) -> Markup:
    html = _markdown().render(text)
    sanitiser = _Sanitiser()
    # Only a comment may open with `<!`: the parser gives up on some other declarations.
    sanitiser.feed(re.sub(r"<(?=!(?!--)|\?)", "&lt;", html))
    sanitiser.close()
    return Markup("".join(sanitiser.parts + [f"</{tag}>" for tag in reversed(sanitiser.open_tags)]))


def to_html(text: str) -> tuple[Markup, str]:
    """Return a summary's HTML, and the remainder of a very long one, which is to be shown as plain text."""
    cut = len(text) if len(text) <= _MAX_RENDERED else text.rfind("\n", 0, _MAX_RENDERED) + 1
    return _render(text[:cut]), text[cut:]
