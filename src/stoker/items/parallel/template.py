"""Makes an item's command line from the user's, by filling in the placeholders. No I/O."""

import os
import re
import shlex
from collections.abc import Sequence

_PLACEHOLDER = re.compile(r"(?<!\$)\{(|\.|/|/\.|#)\}")
"""GNU parallel's placeholders. After a dollar sign, the braces belong to a shell's variable."""
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_SHELL_OPTION_WITH_VALUE = re.compile(r"[-+][a-zA-Z]*[oO]|--rcfile|--init-file")
_SHELL_TOKEN = re.compile(r"""\\.|\$\(|['"()]|(?<!\S)#.*""")


def _values(item: str, number: int) -> dict[str, str]:
    """Return the text for each placeholder, by what stands between its braces."""
    name = os.path.basename(item.rstrip("/"))
    return {"": item, ".": os.path.splitext(item)[0], "/": name, "/.": os.path.splitext(name)[0], "#": str(number)}


def _script_positions(words: Sequence[str]) -> set[int]:
    """Return the positions of the words that a shell will run as code, such as the last one of `sh -ec SCRIPT`."""
    positions = set()
    for start, word in enumerate(words):
        if os.path.basename(word) in _SHELLS:
            position, takes_script = start + 1, False
            while position < len(words) and words[position].startswith(("-", "+")):
                takes_script |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", words[position]))
                position += 2 if _SHELL_OPTION_WITH_VALUE.fullmatch(words[position]) else 1
            if takes_script:
                positions.add(position)
    return positions


def _open_quote(script: str) -> str:
    """Return the quotation mark that is open at the end of this part of a shell script, or "" if none is."""
    opened, position = [""], 0
    while token := _SHELL_TOKEN.search(script, position):
        text, innermost, position = token[0], opened[-1], token.end()
        if text == innermost != "(" or (text, innermost) == (")", "("):
            opened.pop()
        elif innermost == "'" or (innermost == '"' and text.startswith("#")):
            position = token.start() + 1  # here it is ordinary text, which may hold the closing mark
        elif text == "$(" or (innermost != '"' and text in ("(", '"', "'")):
            opened.append(text[-1])
    return opened[-1].strip("(")


def _fill_script(script: str, values: dict[str, str]) -> str:
    """Fill in a shell script. Text that could mean anything to the shell goes into a variable, and is never parsed."""
    variables: dict[str, str] = {}

    def fill(placeholder: re.Match[str]) -> str:
        value = values[placeholder[1]]
        if shlex.quote(value) == value:
            return value
        name = variables.setdefault(value, f"stoker_item_{len(variables)}")
        forms = {"": f'"${name}"', '"': f"${{{name}}}", "'": f"""'"${name}"'"""}
        return forms[_open_quote(script[: placeholder.start()])]

    filled = _PLACEHOLDER.sub(fill, script)
    return "".join(f"{name}={shlex.quote(value)}; " for value, name in variables.items()) + filled


def has_placeholder(word: str) -> bool:
    return bool(_PLACEHOLDER.search(word))


def command_for(template: Sequence[str], item: str, number: int) -> list[str]:
    """Return an item's command. If the template has no placeholder, the item is its last argument."""
    if not any(map(has_placeholder, template)):
        return [*template, item]
    values, scripts = _values(item, number), _script_positions(template)
    return [
        _fill_script(word, values) if position in scripts else _PLACEHOLDER.sub(lambda found: values[found[1]], word)
        for position, word in enumerate(template)
    ]
