"""Reads the service's pages without a browser, and follows their links."""

import html
import re
from urllib.parse import urljoin

from support.box import until


def settled(server, path, **options):
    """Return a page's HTML once all that it shows has been computed."""

    def load():
        text = server.http.get(path, **options).raise_for_status().text
        return 'data-live="1000"' not in text and text

    return until(load, f"{path} to be complete")


def words(page):
    """Return the text of a page's content."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page[page.index("<main") :])).split())


def links(page, path="/"):
    """Return the text and the address of each link in a page's content."""
    found = re.findall(
        r'<a [^>]*?href="([^"]*)"[^>]*>(.*?)</a>', page[page.index("<main") : page.index("</main")], re.S
    )
    return [(words(f"<main>{text}"), urljoin(path, html.unescape(address))) for address, text in found]


def link(page, text):
    """Return the address of the first link whose text starts like this."""
    return next(address for shown, address in links(page) if shown.startswith(text))
