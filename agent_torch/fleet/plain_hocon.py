"""A quick reader for the plain part of HOCON, which includes the JSON that programs write.

pyhocon takes seconds for a thousand workers. This reader knows objects, lists, comments and simple values,
and leaves everything else to pyhocon: substitutions, includes, escapes, dotted or repeated keys, and errors.
"""

from __future__ import annotations

import re
from typing import Any

_MAX_DEPTH = 8

_COMMENT = r"(?:#|//)[^\n]*(?![^\n])"
_BLANK = re.compile(rf"(?:[ \t\n]|{_COMMENT})*")
_AFTER_VALUE = re.compile(rf"[ \t]*(?:,|(?=[\n}}\]#]|//|\Z)){_BLANK.pattern}")
_KEY = re.compile(r'(?:"(\w[\w.:@-]*)"|(?!(?i:include))(\w[\w-]*))(?:[ ]*[:=][ \t]*|[ \t]*(?={))', re.ASCII)
_SCALAR = re.compile(
    r"""
      "(?P<quoted>[^"\\\x00-\x1f]+)"
    | (?P<integer>[0-9]{1,18})(?![\w./-])
    | (?P<float>[0-9]+\.[0-9]+)(?![\w./-])
    | (?P<constant>true|false|null)(?![\w./-])
    | (?P<word>
          [0-9]+(?:\.[0-9]+){2,}
        | (?!(?i:true|false|null|include))[A-Za-z][\w.-]*(?:/[\w.-]+)*
      )(?![\w./-])
    """,
    re.ASCII | re.VERBOSE,
)
_CONSTANTS = {"true": True, "false": False, "null": None}


class _NotPlain(Exception):
    pass


def read_plain(text: str) -> dict[str, Any] | None:
    """What pyhocon would make of the text, or None if it takes pyhocon to tell."""
    reader = _Reader(text)
    try:
        return reader.document()
    except _NotPlain:
        return None


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    def document(self) -> dict[str, Any]:
        self._expect(_BLANK)
        fields = self._object("}" if self._accept("{") else "", 0)
        self._expect(_BLANK)
        if self._position < len(self._text):
            raise _NotPlain
        return fields

    def _object(self, closer: str, depth: int) -> dict[str, Any]:
        fields = {}
        self._expect(_BLANK)
        while not self._accept(closer):
            quoted, bare = self._expect(_KEY).groups()
            if (quoted or bare) in fields:
                raise _NotPlain
            fields[quoted or bare] = self._value(depth + 1)
        return fields

    def _list(self, depth: int) -> list[Any]:
        items = []
        self._expect(_BLANK)
        while not self._accept("]"):
            items.append(self._value(depth + 1))
        return items

    def _value(self, depth: int) -> Any:
        value: Any
        if depth > _MAX_DEPTH:
            raise _NotPlain
        if self._accept("{"):
            value = self._object("}", depth)
        elif self._accept("["):
            value = self._list(depth)
        else:
            value = self._scalar()
        self._expect(_AFTER_VALUE)
        return value

    def _scalar(self) -> Any:
        match = self._expect(_SCALAR)
        if match["integer"]:
            return int(match["integer"])
        if match["float"]:
            return float(match["float"])
        if match["constant"]:
            return _CONSTANTS[match["constant"]]
        return match["quoted"] or match["word"]

    def _accept(self, character: str) -> bool:
        """Step over the character if it is next. The empty string stands for the end of the text."""
        found = self._text[self._position : self._position + 1] == character
        self._position += found
        return found

    def _expect(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = pattern.match(self._text, self._position)
        if not match:
            raise _NotPlain
        self._position = match.end()
        return match
