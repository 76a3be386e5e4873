"""The formats that a record may have: how each is recognised, and what reads it."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Callable, NamedTuple

if TYPE_CHECKING:
    from agent_torch.record.sections import Section


class Syntax(enum.Enum):
    """Each value finds a line that only files of that syntax have. pip's requirements have none of them.

    Any ``key: value`` is YAML, so that is known only by the keys of the formats below.
    """

    TOML = r"""\[\[?[ \t]*[\w"'][\w."' -]*\]\]?[ \t]*(#.*)?$|(lock-version|requires-python) *="""
    JSON = r"""(\[\s*)?\{\s*"\w"""
    YAML = r"""["']?(dependencies|channels)["']?[ \t]*:"""
    CONDA_LIST = (
        r"([\w.-]+=\d[\w.+!]*=[\w.+-]+|@EXPLICIT)[ \t]*$"
        r"|# packages in environment at |List of packages in environment: |(# *)?Name +Version +Build\b"
        r"|\S+/(noarch|(linux|osx|win)-\w+)(/[^\s/]+\.(conda|tar\.bz2)(#\S*)?|::[\w.+!-]+)[ \t]*$"
    )
    PIP_TABLE = r"Package[ \t]+Version\b"


class Format(NamedTuple):
    """A format that is written in TOML, JSON or YAML.

    name: for messages. That of a lock file is also the name under which it is looked for.
    reader: ``module.Name`` within this package, imported only when needed. It makes a ``Record`` of the
        table, its folder and a ``Selection``.
    """

    name: str
    reader: str
    recognises: Callable[[Section], bool]
    syntaxes: tuple[Syntax, ...] = (Syntax.TOML,)
    is_lock: bool = False


def _is_a_project(table: Section) -> bool:
    return "project" in table or "dependency-groups" in table or "poetry" in table.table("tool")


def _is_uvs_lock(table: Section) -> bool:
    return "version" in table and "requires-python" in table and not _is_a_project(table)


# The first that recognises a table reads it, and the last rows take almost any: add a lock file above them.
# Of several lock files in a folder, the first counts.
FORMATS = (
    Format("uv.lock", "uv_lock.UvLock", _is_uvs_lock, is_lock=True),
    Format(
        "poetry.lock",
        "poetry_lock.PoetryLock",
        lambda table: "content-hash" in table.table("metadata"),
        is_lock=True,
    ),
    Format("pylock.toml", "pylock.PyLock", lambda table: "lock-version" in table, is_lock=True),
    Format("pyproject.toml", "pyproject.PyProject", _is_a_project),
    Format(
        "conda's environment.yml",
        "conda_env.read_environment",
        lambda table: table.holds("dependencies", list),
        (Syntax.YAML, Syntax.JSON),
    ),
    Format(
        "the list that pip, uv or conda prints",
        "formats.read_json_list",
        lambda table: table.holds("packages", list) and bool(table.items("packages")),
        (Syntax.JSON,),
    ),
)
LOCK_FILES = tuple(known.name for known in FORMATS if known.is_lock)
FORMATS_HINT = (
    f"give pip requirements, {', '.join(known.name for known in FORMATS[:-1])}, or {FORMATS[-1].name}"
)
