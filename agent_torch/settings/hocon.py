"""HOCON files as plain data. Importing this module loads pyhocon, which takes a tenth of a second."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Mapping

from pyhocon import config_parser
from pyhocon.config_tree import NoneValue
from pyhocon.exceptions import ConfigException, ConfigSubstitutionException
from pyparsing import ParseBaseException

from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import InputError
from agent_torch.model.files import read_text


def read_hocon(path: str | Path, max_megabytes: int = 1) -> Mapping[str, Any]:
    """Read a file as dicts, lists and scalars. It may include other files, and never a URL.

    pyhocon reads about 50 KB a second; the agent's fully commented example has 50 KB.
    """
    includes = _Includes(max_megabytes)
    # The parser looks this name up for each include, and offers no other way in.
    factory, config_parser.ConfigFactory = config_parser.ConfigFactory, includes
    try:
        tree = _plain(includes.parse_file(os.fspath(path)))
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    finally:
        config_parser.ConfigFactory = factory
    if not isinstance(tree, Mapping):
        raise InputError(f"{path} holds a list", "write key: value lines")
    return tree


class _Includes:
    """Stands in for pyhocon's ConfigFactory, which fetches URLs and reads nothing but UTF-8."""

    def __init__(self, max_megabytes: int) -> None:
        self._max_megabytes = max_megabytes
        self._open: list[str] = []

    def parse_URL(self, url: str, **options: Any) -> None:
        raise InputError(
            f"{self._open[-1]} includes the URL {hide_credentials(url)}, which is never fetched",
            "download it and include the file",
        )

    def parse_file(self, path: str, required: bool = True, **options: Any) -> Any:
        if not required and not os.path.exists(path):
            return []
        if os.path.realpath(path) in map(os.path.realpath, self._open):
            raise InputError(f"{path} includes itself")
        text = read_text(path)
        if len(text) > self._max_megabytes << 20:
            raise InputError(
                f"{path} is larger than the limit of {self._max_megabytes} MB", "is it the right file?"
            )
        self._open.append(path)
        try:
            return config_parser.ConfigParser().parse(f"{text}\n", os.path.dirname(path), **options)
        except ParseBaseException as error:
            # Not pyparsing's own message: it quotes the line, which may hold a secret.
            raise InputError(
                f"{path}:{error.lineno}: not valid HOCON, at column {error.column}",
                "close each bracket and quote, and put URLs and versions in double quotes",
            ) from None
        except ConfigSubstitutionException as error:
            raise InputError(f"{path}: {hide_credentials(str(error))}") from None
        # The last four are how pyhocon fails on a bad `include package(...)` or a clash of value types.
        except (ConfigException, ImportError, ValueError, TypeError, AttributeError) as error:
            # Its message would quote whole blocks, with their secrets.
            line = re.search(r"\(line: (\d+)", str(error))
            raise InputError(
                f"{path}{f':{line[1]}' if line else ''}: not valid HOCON",
                "look for a key without a value, values of different kinds side by side, or a bad include",
            ) from None
        finally:
            self._open.pop()


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key.strip('"'): _plain(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, str):
        return str(value)
    return None if isinstance(value, NoneValue) else value
