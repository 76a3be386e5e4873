"""TOML and YAML as checked tables: a value of the wrong type is an error that names its key."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any, Iterator, Mapping

from agent_torch.model.errors import InputError
from agent_torch.model.files import read_text

# Real environments have a few kilobytes, and PyYAML needs seconds for this much.
MAX_YAML_BYTES = 256 * 1024
# tomllib takes quadratic time over the parts of one dotted key.
_DEEP_KEY = re.compile(r"""(?:^|[{,\[])(?:[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.){32}""", re.MULTILINE)


class Section:
    """A mapping from a user's file. A key that is absent gives an empty value."""

    def __init__(self, values: Mapping[str, Any], origin: str, path: str = "") -> None:
        self.origin = origin
        self._values = values
        self._path = path

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def holds(self, key: str, kind: type) -> bool:
        return isinstance(self._values.get(key), kind)

    def text(self, key: str) -> str:
        return self._on_one_line(key, self._typed(key, self._values.get(key, ""), str, "text"))

    def flag(self, key: str) -> bool:
        return bool(self._typed(key, self._values.get(key, False), bool, "true or false"))

    def number(self, key: str) -> int:
        return int(self._typed(key, self._values.get(key, 0), int, "a number"))

    def table(self, *keys: str) -> Section:
        key, *deeper = keys
        found = self._child(key, self._values.get(key, {}))
        return found.table(*deeper) if deeper else found

    def items(self, key: str) -> list[str | Section]:
        """A list of texts and tables. A single one counts as a list of one."""
        found = self._values.get(key, [])
        return [
            self._on_one_line(key, item) if isinstance(item, str) else self._child(key, item)
            for item in (found if isinstance(found, list) else [found])
        ]

    def texts(self, key: str) -> list[str]:
        return [self._typed(key, item, str, "a list of texts") for item in self.items(key)]

    def tables(self, key: str) -> list[Section]:
        return [self._typed(key, item, Section, "a list of tables") for item in self.items(key)]

    def error(self, key: str, problem: str) -> InputError:
        return InputError(
            f"{self.origin}: `{self._path}{key[:80]}` {problem}",
            "correct it, or have its tool write the file again",
        )

    def _child(self, key: str, value: object) -> Section:
        return Section(self._typed(key, value, dict, "a table"), self.origin, f"{self._path}{key[:80]}.")

    def _typed(self, key: str, value: object, kind: type, described: str) -> Any:
        if not isinstance(value, kind):
            raise self.error(key, f"must be {described}")
        return value

    def _on_one_line(self, key: str, text: str) -> str:
        """A line break would start a line of its own among the requirements."""
        text = " ".join(text.split())
        if not text.isprintable() or text.endswith("\\"):
            raise self.error(key, "has a control character, or ends in a backslash")
        return text


def parse_toml(text: str, origin: str) -> Section:
    return Section(toml_values(text, origin), origin)


def toml_values(text: str, origin: str) -> Mapping[str, Any]:
    """Parse TOML within the limit on nesting. Raises InputError."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    if _DEEP_KEY.search(text):
        raise _too_deep(origin)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise _too_deep(origin) from None
    except ValueError as error:
        raise _invalid(origin, "TOML", str(error)) from None


def parse_yaml(text: str, origin: str) -> Section:
    import yaml

    if len(text) > MAX_YAML_BYTES:
        limit = f"{MAX_YAML_BYTES >> 10} kB"
        raise InputError(f"{origin} is larger than the limit of {limit} for YAML", "is it the right file?")
    if re.search(r"(?:[\[{]\s*){32}", text):
        raise _too_deep(origin)
    try:
        if "*" in text and "&" in text:
            _check_aliases(text, origin)
        # This loader builds no objects, and leaves 3.10 as text.
        values = yaml.load(text, yaml.BaseLoader)
    except RecursionError:
        raise _too_deep(origin) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{origin}:{mark.line + 1}" if mark else origin
        problem = str(getattr(error, "problem", None) or error).partition("\n")[0]
        raise _invalid(place, "YAML", problem) from None
    return Section(values if isinstance(values, dict) else {}, origin)


def _check_aliases(text: str, origin: str) -> None:
    """Hold the text to the limit on size as if each alias were written out."""
    import yaml

    size = 0
    sizes: dict[str | None, int] = {}
    starts = []
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.AliasEvent):
            size += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            size += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            starts.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = starts.pop()
            sizes[anchor] = size - start
        if size > MAX_YAML_BYTES:
            limit = f"{MAX_YAML_BYTES >> 10} kB"
            raise InputError(
                f"{origin}, with its aliases written out, is larger than the limit of {limit} for YAML",
                "list each package once",
            )


def parse_json(text: str, origin: str, *, list_as: str) -> Section:
    """``list_as`` is the key under which a bare list is found."""
    import json

    try:
        values = json.loads(text)
    except RecursionError:
        raise _too_deep(origin) from None
    except ValueError as error:
        raise _invalid(origin, "JSON", str(error)) from None
    return Section(values if isinstance(values, dict) else {list_as: values}, origin)


def project_beside(folder: Path | None) -> Section:
    """The ``pyproject.toml`` that a lock file was made from; empty where there is none."""
    path = (folder or Path()) / "pyproject.toml"
    if folder is None or not path.is_file():
        return Section({}, str(path))
    return parse_toml(read_text(path), str(path))


def _too_deep(origin: str) -> InputError:
    return InputError(f"{origin} is nested too deeply to be read", "is it the right file?")


def _invalid(place: str, language: str, problem: str) -> InputError:
    return InputError(f"{place} is not valid {language}: {problem[:200]}", "correct that place")
