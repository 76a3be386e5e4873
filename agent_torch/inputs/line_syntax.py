"""One logical line of pip's requirements format, taken apart only as far as we need to."""

from __future__ import annotations

import re
from urllib.parse import unquote

import attrs
from packaging.utils import canonicalize_name

from agent_torch.inputs.noise import is_noise
from agent_torch.model.line import Line, Option

# pip takes any unambiguous start of an option's name.
_OPTIONS_WITH_VALUES = {
    "--requirement": "-r",
    "--constraint": "-c",
    "--editable": "-e",
    "--index-url": "-i",
    "--find-links": "-f",
    "--extra-index-url": None,
    "--hash": None,
    "--trusted-host": None,
    "--no-binary": None,
    "--only-binary": None,
    "--config-settings": "-C",
    "--pypi-url": None,
    "--global-option": None,
    "--install-option": None,
    "--use-feature": None,
}
_FLAGS = ("--no-index", "--pre", "--prefer-binary", "--require-hashes")
_ALIASES = {"--pypi-url": "--index-url"}
_SHORT_OPTIONS = {short: name for name, short in _OPTIONS_WITH_VALUES.items() if short}
# Repositories whose address tells the project, for VCS lines without #egg=.
_REPOSITORIES = {"pytorch": "torch", "vision": "torchvision", "audio": "torchaudio", "xla": "torch-xla"}

_COMMENT = re.compile(r"(?:^|\s)#")
_FIRST_OPTION = re.compile(r"(?:^|\s)-")
# As a shell splits: no other space ends a word, so none becomes an option that pip would not have seen.
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^ \t])+""")
_PLAIN_WORD = re.compile(r"[^ \t]+")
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


def parse_line(code: str, blank: Line | None = None) -> Line:
    """Fill in a line from its joined text. This never fails: ``problem_in`` tells what is wrong with one."""
    code, comment = _split_at(_COMMENT, code)
    blank = blank or Line()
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
    name, extras, rest = canonicalize_name(named[1].rstrip(".-")), _extras(named[2]), named[3]
    if rest.startswith("@"):
        return attrs.evolve(_with_source(line, rest[1:].strip()), name=name, extras=extras)
    versions, _, marker = rest.partition(";")
    return attrs.evolve(line, name=name, extras=extras, versions=versions.strip(), marker=marker.strip())


def _split_at(pattern: re.Pattern[str], text: str) -> tuple[str, str]:
    found = pattern.search(text)
    cut = found.start() if found else len(text)
    return text[:cut].strip(), text[cut:].strip()


def _with_source(line: Line, source: str) -> Line:
    url, marker = _split_at(_URL_MARKER, source)
    extras = None
    if found := _TRAILING_EXTRAS.search(url):
        url, extras = url[: found.start()], found[1]
    return attrs.evolve(
        line, name=_project_at(url), extras=_extras(extras), url=url, marker=marker[1:].strip()
    )


def _project_at(url: str) -> str | None:
    filename = re.split(r"[/\\]", unquote(re.split(r"[#?]", url)[0]))[-1]
    if filename.lower().endswith(".whl"):
        return canonicalize_name(filename.partition("-")[0])
    if egg := _EGG.search(url):
        return canonicalize_name(egg[1])
    # A folder of a repository holds another project, as pytorch/xla holds torchax.
    found = None if _SUBDIRECTORY.search(url) else _REPOSITORY.search(url)
    return _REPOSITORIES.get(found[1]) if found else None


def _extras(text: str | None) -> tuple[str, ...]:
    return tuple(extra.strip().lower() for extra in (text or "").split(",") if extra.strip())


def _options(text: str) -> tuple[Option, ...]:
    words = iter(_WORD.findall(text) if "'" in text or '"' in text else _PLAIN_WORD.findall(text))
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
    if start in _OPTIONS_WITH_VALUES or start in _FLAGS:
        return start
    names = [name for name in (*_OPTIONS_WITH_VALUES, *_FLAGS) if name.startswith(start)]
    return names[0] if len(names) == 1 else start
