"""One logical line of pip's requirements format, taken apart only as far as we need to."""

from __future__ import annotations

import re
from urllib.parse import unquote

import attrs
from packaging.utils import canonicalize_name

SOURCE_OPTIONS = ("--index-url", "--extra-index-url", "--find-links")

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
_REPOSITORY = re.compile(r"github\.com[/:]pytorch/(\w+)(?:\.git)?/?(?:[@#]|$)")
# Pasted from a web page, these look like a space or like nothing.
_INVISIBLE = {0x200B: None, 0x00A0: " "}


@attrs.frozen
class Option:
    """``name`` is the long form; ``text`` is the option and its value as they were written."""

    name: str
    value: str
    text: str


@attrs.frozen(kw_only=True, eq=False)
class Line:
    """Two lines with the same text are still two lines, so a line equals only itself.

    text: as written, with its continuations.
    code: joined, without the comment.
    name: normalised; None for a comment, options alone, or a source that does not tell it.
    versions: what follows the name and extras, if it is no URL. Not validated.
    url: a URL or a path.
    constraint: whether it was reached through ``-c``.
    via: what needs it, as the ``# via`` comments of pip-compile and uv tell.
    """

    text: str
    location: str
    code: str = ""
    comment: str = ""
    name: str | None = None
    extras: tuple[str, ...] = ()
    versions: str = ""
    url: str | None = None
    marker: str = ""
    options: tuple[Option, ...] = ()
    constraint: bool = False
    via: tuple[str, ...] = ()

    def values(self, *options: str) -> list[str]:
        return [option.value for option in self.options if option.name in options]

    @property
    def is_options(self) -> bool:
        """On a requirement's line, pip ignores all options but that requirement's own."""
        return self.code.startswith("-") and self.url is None

    @property
    def hashes(self) -> list[str]:
        """Its ``--hash`` options, as written."""
        return [option.text for option in self.options if option.name == "--hash"]

    @property
    def requirement(self) -> str:
        return without_hashes(self.code)


def without_hashes(code: str) -> str:
    """They would drown any message."""
    return " ".join(re.sub(r"--hash[= ]\s*\S+", "", code).split())


def parse_line(text: str, joined: str, location: str, *, constraint: bool = False) -> Line:
    """Never fails: a line that we cannot read is pip's business, unless its name makes it ours."""
    cut = found.start() if (found := _COMMENT.search(joined)) else len(joined)
    code, comment = joined[:cut].strip(), joined[cut:].strip()
    cut = found.start() if (found := _FIRST_OPTION.search(code)) else len(code)
    head, options = code[:cut].translate(_INVISIBLE).strip(), _options(code[cut:].lstrip())
    line = Line(
        text=text, location=location, code=code, comment=comment, options=options, constraint=constraint
    )

    if not head:
        return _with_source(line, editable[0]) if (editable := line.values("--editable")) else line
    named = _NAMED.fullmatch(head)
    if _LOCATION.match(head):
        return _with_source(line, head)
    if not named:
        return line
    name, extras, rest = canonicalize_name(named[1].rstrip(".-")), _extras(named[2]), named[3]
    if rest.startswith("@"):
        return attrs.evolve(_with_source(line, rest[1:].strip()), name=name, extras=extras)
    versions, _, marker = rest.partition(";")
    return attrs.evolve(line, name=name, extras=extras, versions=versions.strip(), marker=marker.strip())


def _with_source(line: Line, source: str) -> Line:
    url, marker = [*_URL_MARKER.split(source, maxsplit=1), ""][:2]
    url, extras = url.strip(), None
    if found := _TRAILING_EXTRAS.search(url):
        url, extras = url[: found.start()], found[1]
    return attrs.evolve(line, name=_project_at(url), extras=_extras(extras), url=url, marker=marker.strip())


def _project_at(url: str) -> str | None:
    filename = re.split(r"[/\\]", unquote(re.split(r"[#?]", url)[0]))[-1]
    if filename.lower().endswith(".whl"):
        return canonicalize_name(filename.partition("-")[0])
    if egg := _EGG.search(url):
        return canonicalize_name(egg[1])
    return _REPOSITORIES.get(found[1]) if (found := _REPOSITORY.search(url)) else None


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
