"""Renders a step's summary as HTML. A workflow wrote it, so only plain formatting is kept, and nothing is fetched."""

import re
from functools import lru_cache
from html.parser import HTMLParser

from markupsafe import Markup, escape

_MAX_RENDERED = 64 * 1024
_ALLOWED_TAGS = frozenset(
    "a b blockquote br code dd del details div dl dt em h1 h2 h3 h4 h5 h6 hr i ins kbd li ol p pre s span strong sub "
    "summary sup table tbody td tfoot th thead tr ul".split()
)
_VOID_TAGS = ("br", "hr")
_MAX_DEPTH = 40


def _link(address: str) -> str:
    is_web = re.match(r"https?://", address, re.I)
    return f'<a href="{escape(address)}" rel="nofollow noopener noreferrer">' if is_web else "<a>"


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
        elif tag not in _ALLOWED_TAGS or len(self.open_tags) > _MAX_DEPTH:
            self.handle_data(self.get_starttag_text() or "")
        else:
            spans = ("colspan", "rowspan", "start")
            kept = "".join(
                f' {name}="{attributes[name]}"' for name in spans if re.fullmatch("[0-9]+", attributes.get(name, ""))
            )
            if side := re.search("right|center", attributes.get("style", "") + attributes.get("align", "")):
                kept += f' class="{side[0]}"'
            if tag == "details" and "open" in attributes:
                kept += " open"
            self.parts.append(_link(attributes.get("href", "")) if tag == "a" else f"<{tag}{kept}>")
            if tag not in _VOID_TAGS:
                self.open_tags.append(tag)

    def handle_endtag(self, tag: str) -> None:
        if tag not in _ALLOWED_TAGS and tag != "img":
            self.handle_data(f"</{tag}>")
        while tag in self.open_tags:
            closed = self.open_tags.pop()
            self.parts.append(f"</{closed}>")
            if closed == tag:
                break

    def handle_data(self, data: str) -> None:
        self.parts.append(escape(data))


@lru_cache(maxsize=64)
def _render(text: str) -> Markup:
    from markdown_it import MarkdownIt  # slow to load, and few pages have a summary

    html = MarkdownIt("commonmark", {"html": True}).enable(["table", "strikethrough"]).render(text)
    sanitiser = _Sanitiser()
    # Only a comment may open with `<!`: the parser gives up on some other declarations.
    sanitiser.feed(re.sub(r"<(?=!(?!--)|\?)", "&lt;", html))
    sanitiser.close()
    return Markup("".join(sanitiser.parts + [f"</{tag}>" for tag in reversed(sanitiser.open_tags)]))


def to_html(text: str) -> tuple[Markup, str]:
    """Return a summary's HTML, and the remainder of a very long one, which is to be shown as plain text."""
    cut = len(text) if len(text) <= _MAX_RENDERED else text.rfind("\n", 0, _MAX_RENDERED) + 1
    return _render(text[:cut]), text[cut:]
