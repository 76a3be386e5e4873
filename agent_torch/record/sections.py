"""TOML, JSON and YAML as checked tables: a value of the wrong type is an error that names its key."""

from __future__ import annotations

import itertools
import json
import re
import sys
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

from packaging.utils import canonicalize_name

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

    @property
    def name(self) -> str:
        """Its ``name``, normalised."""
        return canonicalize_name(self.text("name"))

    def spellings(self, *names: str) -> list[str]:
        """Find its own keys for these names of projects, extras or groups."""
        normalised = set(map(canonicalize_name, names))
        return [key for key in self if canonicalize_name(key) in normalised]

    def holds(self, key: str, expected: type) -> bool:
        return isinstance(self._values.get(key), expected)

    def text(self, key: str) -> str:
        return self._on_one_line(key, self._typed(key, self._values.get(key, ""), str, "text"))

    def first_text(self, *keys: str) -> str:
        return next(filter(None, map(self.text, keys)), "")

    def flag(self, key: str, *, default: bool = False) -> bool:
        return bool(self._typed(key, self._values.get(key, default), bool, "true or false"))

    def number(self, key: str) -> int:
        return int(self._typed(key, self._values.get(key, 0), int, "a number"))

    def table(self, *keys: str) -> Section:
        key, *deeper = keys
        found = self._child(key, self._values.get(key, {}))
        return found.table(*deeper) if deeper else found

    def items(self, key: str) -> list[str | Section]:
        """Read a list of texts and tables. A single one counts as a list of one."""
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

    def _typed(self, key: str, value: object, expected: type, described: str) -> Any:
        if not isinstance(value, expected):
            raise self.error(key, f"must be {described}")
        return value

    def _on_one_line(self, key: str, text: str) -> str:
        """Join its lines, as each would become a line of its own among the requirements."""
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
    values: Mapping[str, Any] = _loaded(tomllib.loads, text, origin, "TOML")
    return values


def parse_json(text: str, origin: str) -> Section:
    """Parse JSON. A bare list is found under ``packages``."""
    values = _loaded(json.loads, text, origin, "JSON")
    return Section(values if isinstance(values, dict) else {"packages": values}, origin)


def parse_yaml(text: str, origin: str) -> Section:
    import yaml

    too_large = f"is larger than the limit of {MAX_YAML_BYTES >> 10} kB for YAML"
    if len(text) > MAX_YAML_BYTES:
        raise InputError(f"{origin} {too_large}", "is it the right file?")
    if re.search(r"(?:[\[{]\s*){32}", text):
        raise _too_deep(origin)
    try:
        # This loader builds no objects, and leaves 3.10 as text.
        values = _loaded(lambda text: yaml.load(text, yaml.BaseLoader), text, origin, "YAML")
    except yaml.MarkedYAMLError as error:
        place = f"{origin}:{error.problem_mark.line + 1}" if error.problem_mark else origin
        raise _invalid(place, "YAML", error.problem) from None
    except yaml.YAMLError as error:
        raise _invalid(origin, "YAML", error) from None
    if any(size > MAX_YAML_BYTES for size in itertools.accumulate(_sizes(values))):
        raise InputError(f"{origin}, with its aliases written out, {too_large}", "list each package once")
    return Section(values if isinstance(values, dict) else {}, origin)


def _sizes(root: object) -> Iterator[int]:
    """Yield the size of each value in a YAML document, as often as aliases repeat it."""
    waiting = [root]
    while waiting:
        value = waiting.pop()
        yield len(value) + 1 if isinstance(value, str) else 1
        if isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif isinstance(value, list):
            waiting += value


def project_beside(folder: Path | None) -> Section:
    """Read the ``pyproject.toml`` in a folder; empty where there is none."""
    if folder is None:
        return Section({}, "pyproject.toml")
    path = folder / "pyproject.toml"
    return parse_toml(read_text(path) if path.is_file() else "", str(path))


def _loaded(load: Callable[[str], Any], text: str, origin: str, language: str) -> Any:
    try:
        return load(text)
    except RecursionError:
        raise _too_deep(origin) from None
    except (ValueError, OverflowError) as error:
        raise _invalid(origin, language, error) from None


def _too_deep(origin: str) -> InputError:
    return InputError(f"{origin} is nested too deeply to be read", "is it the right file?")


def _invalid(place: str, language: str, problem: object) -> InputError:
    first_line = str(problem).partition("\n")[0]
    return InputError(f"{place} is not valid {language}: {first_line[:200]}", "correct that place")
