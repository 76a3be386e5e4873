"""One logical line of pip's requirements format: its parts, what is wrong with it, or that it is noise.

What any release of pip has accepted passes.
"""

from __future__ import annotations

import re
from urllib.parse import unquote

import attrs
from packaging.utils import canonicalize_name

from agent_torch.facts.stack import PROJECTS, in_stack
from agent_torch.model.line import Line, Option
from agent_torch.record.format_table import FORMATS_HINT

_SHORT_OPTIONS = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
    "-C": "--config-settings",
}
_OPTIONS_WITH_VALUES = (
    *_SHORT_OPTIONS.values(),
    "--extra-index-url",
    "--hash",
    "--trusted-host",
    "--no-binary",
    "--only-binary",
    "--pypi-url",
    "--global-option",
    "--install-option",
    "--use-feature",
)
_LONG_OPTIONS = (*_OPTIONS_WITH_VALUES, "--no-index", "--pre", "--prefer-binary", "--require-hashes")
_ALIASES = {"--pypi-url": "--index-url"}
# Repositories whose address tells the project, for VCS lines without #egg=.
_REPOSITORIES = {"pytorch": "torch", **{row.repository: row.name for row in PROJECTS if row.repository}}

_COMMENT = re.compile(r"(?:^|\s)#")
_FIRST_OPTION = re.compile(r"(?:^|\s)-")
# As a shell splits: no other space ends a word, so none becomes an option that pip would not have seen.
_WORD = re.compile(r"""(?:[^ \t"']+|"[^"]*"|'[^']*'|["'])+""")
_NAMED = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[([^\[\]]*)\])?\s*(.*)", re.DOTALL)
_LOCATION = re.compile(
    r"[A-Za-z][A-Za-z0-9+.-]*:[/\\]|file:|[./\\~]|\$\{|[\w.+%-]*[/\\]|[^\s@;=<>]*\.whl\b", re.I
)
_URL_MARKER = re.compile(r"\s;|;\s|(?<=\.whl);")
_TRAILING_EXTRAS = re.compile(r"\[([\w\s,.-]*)\]$")
_EGG = re.compile(r"[#&]egg=([\w.-]+)")
_SUBDIRECTORY = re.compile(r"[#&]subdirectory=(?![./]*(?:&|$))")
_REPOSITORY = re.compile(r"github\.com[/:]pytorch/(\w+)(?:\.git)?/?(?:[@#]|$)")
# Pasted from a web page, these look like a space or like nothing.
_INVISIBLE = {0x200B: None, 0x00A0: " "}
_BLANK = Line()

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

# What gets saved or pasted along with a list of packages: warnings, notices, prompts and code fences.
_MESSAGES = (
    r"(?:WARNING|DEPRECATION|warning|Note|hint): |\[notice\] |warning +libmamba ",
    r"You (?:are using pip version|should consider upgrading) ",
    r"Using (?:C?Python|PyPy) \d|Resolved \d+ packages? in ",
    r"List of packages in environment: ",
)
# As in `(venv) me@host:~/repo$`, `[me@host repo]#`, `me@host repo %`, `PS C:\repo>` and `In [1]:`.
_PLACE = r"[\w.-]+@[\w.-]+[: ][^$#%\n]{0,200}|\[[^\]\n]{1,200}\]|(?:PS )?(?:[A-Z]:\\|[~/])[^$#%>\n]{0,200}"
_PROMPT = rf"(?:\([^)\n]{{1,200}}\) ?){{0,2}}(?:(?:{_PLACE}|(?:ba|z)?sh-[\d.]+)? ?[$#%>\u276f]|In \[\d+\]:) ?"
# No command that installs is among them, as its packages would be lost.
_LISTING = (
    r"[!%]?(?:\S{1,200} (?:-m )?)?\S{0,200}?\b(?:pip[\d.]*|conda|mamba|micromamba)(?:\.exe)? "
    r"(?:freeze|list|export|env export)\b"
)
_AFTER_A_PROMPT = r"(?:cat|type|cd|source|conda activate) |$"
# Python's own warnings end with the line that has raised them. Those of conda take several.
_WARNING_START = re.compile(r"\S.{0,300}\.py:\d+: \w*Warning: ")
_WARN_CALL = r" *(?:warnings\.)?warn\("
_WARNING_END = re.compile(f" {_WARN_CALL}")
_COMMANDS = (rf"(?:{_PROMPT})?{_LISTING}", rf"{_PROMPT}(?:{_AFTER_A_PROMPT})")
_NOISE = re.compile("|".join([*_MESSAGES, *_COMMANDS, _WARNING_START.pattern, _WARN_CALL, r"```\w*$"]))
# An interrupted pip leaves a folder such as `~umpy`, which is then listed as `~umpy` or `-umpy`.
_LEFTOVER = re.compile(r"(?:~|-(?!-))([\w.~-]*)(?:==| +)\d[\w.+!]*")


def parse_line(code: str, blank: Line = _BLANK) -> Line:
    """Fill in a line from its joined text. This never fails: ``problem_in`` tells what is wrong with one."""
    code, comment = _split_at(_COMMENT, code)
    if is_noise(code):
        return attrs.evolve(blank, code=code, comment=comment)
    head, options = _split_at(_FIRST_OPTION, code)
    head = head.translate(_INVISIBLE).strip()
    line = attrs.evolve(blank, code=code, comment=comment, options=_options(options))
    if not head:
        editable = line.values("--editable")
        return _with_source(line, editable[0]) if editable else line
    if _LOCATION.match(head):
        return _with_source(line, head)
    named = _NAMED.fullmatch(head)
    if not named:
        return line
    spelled, in_brackets, rest = named.groups("")
    name, extras = canonicalize_name(spelled.rstrip(".-")), _extras(in_brackets)
    if rest.startswith("@") and (sourced := _with_source(line, rest[1:].strip())).url:
        return attrs.evolve(sourced, name=name, extras=extras)
    versions, _, marker = rest.partition(";")
    return attrs.evolve(line, name=name, extras=extras, versions=versions.strip(), marker=marker.strip())


def _split_at(pattern: re.Pattern[str], text: str) -> tuple[str, str]:
    found = pattern.search(text)
    cut = found.start() if found else len(text)
    return text[:cut].strip(), text[cut:].strip()


def _with_source(line: Line, source: str) -> Line:
    url, marker = _split_at(_URL_MARKER, source)
    extras = ""
    if found := _TRAILING_EXTRAS.search(url):
        url, extras = url[: found.start()], found[1]
    return attrs.evolve(
        line, name=_project_at(url), extras=_extras(extras), url=url, marker=marker[1:].strip()
    )


def _project_at(url: str) -> str:
    filename = re.split(r"[/\\]", unquote(re.split(r"[#?]", url)[0]))[-1]
    if filename.lower().endswith(".whl"):
        return canonicalize_name(filename.partition("-")[0])
    if egg := _EGG.search(url):
        return canonicalize_name(egg[1])
    # A folder of a repository holds another project, as pytorch/xla holds torchax.
    found = None if _SUBDIRECTORY.search(url) else _REPOSITORY.search(url)
    return _REPOSITORIES.get(found[1], "") if found else ""


def _extras(text: str) -> tuple[str, ...]:
    return tuple(extra.strip().lower() for extra in text.split(",") if extra.strip())


def _options(text: str) -> tuple[Option, ...]:
    words = iter(_WORD.findall(text))
    options = []
    for word in words:
        if word.startswith("--"):
            name, _, value = word.partition("=")
            name = _long_name(name)
        elif word[:2] in _SHORT_OPTIONS:
            name, value = _SHORT_OPTIONS[word[:2]], word[2:]
        else:
            name, value = word, ""
        if name in _OPTIONS_WITH_VALUES and not value:
            value = next(words, "")
            word = f"{word} {value}"
        options.append(Option(_ALIASES.get(name, name), value.strip("'\""), word))
    return tuple(options)


def _long_name(start: str) -> str:
    """Complete an option's name, of which pip takes any unambiguous start."""
    names = [name for name in _LONG_OPTIONS if name.startswith(start)]
    return names[0] if len(names) == 1 else start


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
        return not line.values("--editable") and bool(_OPTION.fullmatch(line.options[0].name))
    return bool(line.name and _CONDA_VERSION.fullmatch(line.versions))


def _problem_in_options(line: Line) -> str | None:
    if line.values("--editable"):
        return "a path or a URL must follow -e"
    stray = next((option.name for option in line.options if not _OPTION.fullmatch(option.name)), "")
    if stray.startswith("-"):
        return "it is neither an option nor a requirement; remove it, or make it a comment"
    if _PACKAGE.fullmatch(stray):
        return "pip ignores a package on a line of options, so put each on a line of its own"
    return None


def _problem_in_requirement(line: Line) -> str | None:
    if line.versions.startswith("@"):
        return "a URL must follow the @"
    if not (line.name or line.url):
        return FORMATS_HINT
    if not all(map(_EXTRA.fullmatch, line.extras)):
        return "extras are names, separated by commas"
    if line.marker and not _is_marker(line.marker):
        return INVALID_MARKER
    if line.is_readable:
        return None
    clauses = [clause.strip() for clause in line.versions.strip("()").split(",")]
    if all(_CLAUSE.fullmatch(clause) for clause in clauses if clause):
        return None
    if re.search(r"\s[A-Za-z]", f" {line.versions}"):
        return "put each package on a line of its own, and start any other text with #"
    return version_hint(line)


def version_hint(line: Line) -> str:
    name = line.name[:80]
    return f"write a version like `{name}==2.5.1` or `{name}>=2.1,<3`"


def _is_marker(text: str) -> bool:
    from packaging.markers import Marker

    try:
        Marker(text)
    except (ValueError, SyntaxError, RecursionError):
        return False
    return True


def is_noise(code: str) -> bool:
    """Whether a line, without its comment, is something that tools and terminals print around a list."""
    code = code.replace("\xa0", " ")
    if leftover := _LEFTOVER.fullmatch(code):
        return not in_stack(leftover[1].lower())
    return bool(_NOISE.match(code))


def without_noise(text: str) -> str:
    """Blank the lines that are noise, so that the others keep their numbers."""
    lines, start = text.split("\n"), None
    for number, line in enumerate(lines):
        if _WARNING_START.match(line):
            start = number
        elif start is not None and _WARNING_END.match(line):
            lines[start:number] = [""] * (number - start)
            start = None
        if not line.lstrip().startswith(("#", "- ")) and is_noise(line.strip()):
            lines[number] = ""
    return "\n".join(lines)
