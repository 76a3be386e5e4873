"""Why a line is no requirement. What any release of pip has accepted passes."""

from __future__ import annotations

import re

from agent_torch.model.line import Line

_EXTRA = re.compile(r"[a-z0-9]([\w.-]*[a-z0-9])?")
# Old pips took any word for a version.
_CLAUSE = re.compile(r"(?:[=!~<>]=|[<>])=?\s*[^\s,;()]*")
_OPTION = re.compile(r"--[a-z][\w-]*|-[A-Za-z]")
_PACKAGE = re.compile(r"[A-Za-z][\w.-]*([\[<>=!~].*)?")
_COMMAND = re.compile(r"\b(pip[\d.]*|conda|mamba|uv|poetry) (install|add)\b")
_CONDA_VERSION = re.compile(r"=?[\d*]\S*( \S+)?")

# These two are mended. The ClearML SDK records a part of a namespace as `google google_api_core`.
MODULE_AND_PROJECT = re.compile(r"(\w+) (?P<project>\1[_.-][\w.-]+) *(?P<pin>== *[\w.]+)?")
NAMELESS = re.compile(r"==\s*\S*")

INVALID_MARKER = 'its marker is not valid; one looks like `; sys_platform == "linux"`'
FORMATS = (
    "give pip requirements, uv.lock, poetry.lock, pylock.toml, pyproject.toml, "
    "conda's environment.yml, or the list that pip, uv or conda prints"
)


def problem_in(line: Line) -> str | None:
    """Tell how to correct a line that pip would reject, or in which it would overlook a package."""
    # Only pip expands variables.
    if "${" in line.code:
        return None
    if NAMELESS.fullmatch(line.code) or MODULE_AND_PROJECT.fullmatch(line.code):
        return None
    if _COMMAND.search(line.code):
        return "this is a command; list only its packages, each on a line of its own"
    if re.match(r"[-*+\u2022]\s", line.code):
        return "remove the list's bullets, or give the whole environment.yml"
    if line.code.startswith(("'", '"', "`")):
        return "remove the quotes, and any comma after them"
    if line.is_options:
        return _problem_in_options(line)
    return _problem_in_requirement(line)


def may_serve_a_task(line: Line) -> bool:
    """Whether a line with a problem lets a task run all the same.

    pip passes over the words after an option, and the agent hands its lines to conda if that is its manager.
    """
    if line.is_options:
        return bool(_OPTION.fullmatch(line.options[0].name))
    return bool(line.name and _CONDA_VERSION.fullmatch(line.versions))


def _problem_in_options(line: Line) -> str | None:
    stray = next((option.name for option in line.options if not _OPTION.fullmatch(option.name)), "")
    if stray.startswith("-"):
        return "it is neither an option nor a requirement; remove it, or make it a comment"
    if _PACKAGE.fullmatch(stray):
        return "pip ignores a package on a line of options, so put each on a line of its own"
    return None


def _problem_in_requirement(line: Line) -> str | None:
    if line.url == "":
        return "a URL must follow the @"
    if not (line.name or line.url):
        return FORMATS
    if not all(map(_EXTRA.fullmatch, line.extras)):
        return "extras are names, separated by commas"
    if line.marker and not _is_marker(line.marker):
        return INVALID_MARKER
    if line.url or line.allowed:
        return None
    clauses = [clause.strip() for clause in line.versions.strip("()").split(",")]
    if all(_CLAUSE.fullmatch(clause) for clause in clauses if clause):
        return None
    if re.search(r"\s[A-Za-z]", f" {line.versions}"):
        return "put each package on a line of its own, and start any other text with #"
    return version_hint(line)


def version_hint(line: Line) -> str:
    name = (line.name or "")[:80]
    return f"write a version like `{name}==2.5.1` or `{name}>=2.1,<3`"


def _is_marker(text: str) -> bool:
    from packaging.markers import Marker

    try:
        Marker(text)
    except (ValueError, SyntaxError, RecursionError):
        return False
    return True
