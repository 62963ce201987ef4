"""The one formatter that makes text visible in pages and terminals."""

import unicodedata

_MARKS = {" ": "␣", "\n": "↵", "\t": "⇥", "\r": "␍"}


def _escape(character: str) -> str:
    if character.isprintable() and not unicodedata.combining(character):
        return character
    return character.encode("unicode_escape").decode("ascii")


def visible(token: str) -> str:
    """A token with its whitespace and control characters spelt out. Not yet escaped for HTML."""
    if len(token) > 4 and not (token.strip(" ") and token[1:].strip(" ")):
        first = token[0] if token[0] != " " else ""
        return f"{visible(first) if first else ''}␣×{len(token) - len(first)}"
    return "".join(_MARKS.get(character) or _escape(character) for character in token) or "∅"


def printable(message: str) -> str:
    """Prose that may quote a user's text, with nothing in it that a terminal would obey."""
    return "".join(c if c == "\n" or c.isprintable() else _escape(c) for c in message)
