"""Converts a log line with ANSI escapes to HTML. Colours map to a small palette that is legible in light and dark."""

import colorsys
import re

from markupsafe import Markup, escape

from stoker.wording import strip_escapes

_SGR_SEQUENCE = re.compile(r"\x1b\[([0-9;:]{0,200})m")
_ATTRIBUTES = {1: "bold", 2: "faint", 3: "italic", 4: "underline"}
_RESETS = {22: ("bold", "faint"), 23: ("italic",), 24: ("underline",), 39: ("fg",), 49: ("bg",)}
_COLOURS_BY_HUE = (1, 3, 2, 6, 4, 5)


def _nearest_colour(red: int, green: int, blue: int) -> int:
    hue, light, saturation = colorsys.rgb_to_hls(*(min(value, 255) / 255 for value in (red, green, blue)))
    if saturation > 0.2:
        return _COLOURS_BY_HUE[round(hue * 6) % 6]
    return 8 if light < 0.7 else 7


def _pop_extended_colour(codes: list[int]) -> int:
    """Remove the arguments of a `38` or `48` code from `codes`, and return the nearest palette colour."""
    padded = [*codes[:4], 0, 0, 0, 0]
    kind, values = padded[0], padded[1:]
    del codes[: 4 if kind == 2 else 2]
    if kind == 2:
        return _nearest_colour(*values[:3])
    if (number := values[0]) < 16:
        return number
    if number >= 232:
        return _nearest_colour(*[10 * (number - 232) + 8] * 3)
    return _nearest_colour(*(51 * ((number - 16) // step % 6) for step in (36, 6, 1)))


def _apply_codes(style: dict[str, str], parameters: str) -> None:
    codes = [int(code or 0) for code in re.split("::|[;:]", parameters)]
    while codes:
        if (code := codes.pop(0)) == 0:
            style.clear()
        elif code in _ATTRIBUTES:
            style[_ATTRIBUTES[code]] = _ATTRIBUTES[code]
        elif code in _RESETS:
            for name in _RESETS[code]:
                style.pop(name, None)
        elif code // 10 in (3, 4, 9, 10):
            layer = "fg" if code // 10 in (3, 9) else "bg"
            if code % 10 == 8:
                colour = _pop_extended_colour(codes)
            elif code >= 90:  # the bright colours
                colour = code % 10 + 8
            else:
                colour = code % 10
            style[layer] = f"{layer}{colour if colour == 8 else colour % 8}"


def to_html(line: str) -> Markup:
    """Convert one line. As on GitHub, each line starts with no style."""
    if line.isprintable():
        return escape(line)
    parts, style = [], dict[str, str]()
    for index, piece in enumerate(_SGR_SEQUENCE.split(line)):
        if index % 2:
            _apply_codes(style, piece)
        elif text := escape(strip_escapes(piece)):
            parts.append(f'<span class="{" ".join(style.values())}">{text}</span>' if style else text)
    return Markup("".join(parts))
