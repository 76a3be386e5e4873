"""Where the task's installer looks for packages, and its other settings, in uv's words."""

from __future__ import annotations

import argparse
import functools
import os
import re
from pathlib import Path
from typing import Iterator, Sequence

import attrs

from agent_torch.environment.installer import Installer
from agent_torch.environment.uv import unconfigured_environ
from agent_torch.model.credentials import user_info_in, without_secrets
from agent_torch.model.line import Document, Line, Option, option_line
from agent_torch.net.hosts import host_of, origin_of
from agent_torch.net.trust import Trust, configured_trust, proxy_variables

# With these, the installer does something else than put packages into the environment.
_ELSEWHERE = re.compile(
    r"-t|--(target|prefix|root|user|platform|abi|implementation|python-(version|platform)|dry-run)"
)
# With these, it would take other files than uv does.
_UNUSUAL = re.compile(
    r"-C|--(prefer-binary|ignore-requires-python|(global|install)-option|config-settings?|isolated"
    r"|config-file|no-config|no-clean|exact)"
)
_SWITCHES = {
    "--no-index": "--no-index",
    "--pre": "--prerelease=allow",
    "--no-deps": "--no-deps",
    "--no-dependencies": "--no-deps",
}
_UPGRADING = ("-U", "--upgrade", "--force-reinstall", "--reinstall", "-I", "--ignore-installed")
_VALUED = ("--no-binary", "--only-binary", "--resolution", "--prerelease")
_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")
# We read these ourselves, or they are not for a resolve beside stand-ins.
_TAKEN_VARIABLES = ("UV_CONSTRAINT", "UV_OVERRIDE", "UV_TORCH_BACKEND", "UV_NO_CACHE", "UV_REQUIRE_HASHES")
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|::1")


@attrs.frozen(kw_only=True)
class Indexes:
    """An installer's settings, as far as they decide which file it takes.

    as_pip: whether uv's own settings are ignored, and a source that fails is passed over, as pip would.
    first: the extra ones that alone supply each package that they have.
    flat: those that lines are bound to, and that are one page of links.
    constraints, overrides: the paths or URLs of such files.
    cutoff: the date after which it takes no upload.
    switches: its other settings, as uv's flags.
    upgrades: whether an installed package gives way to a newer one.
    unusual: the first of its flags that only the installer itself can honour.
    elsewhere: the first of its flags that keeps it from changing the environment.
    """

    installer: Installer
    as_pip: bool
    main: str | None = attrs.field(default=None, repr=False)
    extra: Sequence[str] = attrs.field(default=(), repr=False)
    find_links: Sequence[str] = attrs.field(default=(), repr=False)
    first: Sequence[str] = attrs.field(default=(), repr=False)
    flat: Sequence[str] = attrs.field(default=(), repr=False)
    constraints: Sequence[str] = ()
    overrides: Sequence[str] = ()
    cutoff: str | None = None
    switches: Sequence[str] = ()
    retries: str | None = None
    trusted_hosts: Sequence[str] = ()
    upgrades: bool = False
    unusual: str | None = None
    elsewhere: str | None = None

    @property
    def urls(self) -> list[str]:
        """The sources on a network. They may hold the credentials that their files need."""
        in_variables = " ".join(self.environ().get(name, "") for name in _INDEX_VARIABLES).split()
        unnamed = (re.sub(r"^[\w.-]+=", "", index) for index in in_variables)
        return [url for url in (*self.extra, *self.find_links, *unnamed) if "://" in url]

    def following(self, document: Document) -> Indexes:
        """Search them as the project's own tool would, whichever installer the task has."""
        first = [url for url in map(expanded, document.first_indexes) if url in self.extra]
        indexes = self.with_switch("--index-strategy", "first-index") if first else self
        extra = list(dict.fromkeys([*first, *self.extra]))
        return attrs.evolve(indexes, first=first, flat=document.flat_indexes, extra=extra)

    def with_switch(self, flag: str, value: str) -> Indexes:
        """Replace one setting, as uv takes no flag twice."""
        others = [switch for switch in self.switches if not switch.startswith(f"{flag}=")]
        return attrs.evolve(self, switches=[*others, f"{flag}={value}"])

    def options(self) -> list[Line]:
        """Spell the sources for a requirements file, where other users cannot see their passwords."""
        return list(map(option_line, self._options()))

    def environ(self) -> dict[str, str]:
        """Make the variables under which our uv acts as this installer would."""
        environ = unconfigured_environ() if self.as_pip else dict(os.environ)
        environ.update(proxy_variables(configured_trust(os.environ)))
        for name in (*_TAKEN_VARIABLES, "PYTHONPATH"):
            environ.pop(name, None)
        # A variable outranks a file's option.
        if self.main:
            environ["UV_DEFAULT_INDEX"] = self.location(self.main)
            environ.pop("UV_INDEX_URL", None)
        if self.retries:
            environ["UV_HTTP_RETRIES"] = self.retries
        if self.trusted_hosts:
            environ["UV_INSECURE_HOST"] = " ".join(self.trusted_hosts)
        return environ

    def dead_source(self, words: str) -> str | None:
        """Find the source that a failure of uv's is about, if pip would go on without it."""
        if not self.as_pip:
            return None
        optional = [place for place in (*self.extra, *self.find_links) if place not in self.first]
        named = [place for place in optional if without_secrets(self.location(place)).rstrip("/") in words]
        return max(named, key=len, default=None)

    def without(self, source: str) -> Indexes:
        extra = [place for place in self.extra if place != source]
        links = [place for place in self.find_links if place != source]
        return attrs.evolve(self, extra=extra, find_links=links)

    def authorized(self, index: str) -> str:
        """Give an index that a record names the login that the installer has for its server."""
        index = expanded(index)
        logins = [user_info_in(url) for url in self.urls if origin_of(url) == origin_of(index)]
        login = "" if user_info_in(index) else next(filter(None, logins), "")
        return index.replace("://", f"://{login}@", 1) if login else self.location(index)

    def location(self, place: str) -> str:
        """Give a URL as it is, and a path as a URL."""
        return place if "://" in place else self._path(place).as_uri()

    def _options(self) -> Iterator[Option]:
        for name, places in (("--extra-index-url", self.extra), ("--find-links", self.find_links)):
            for place in filter(self._is_heeded, places):
                yield Option(name, self.location(place))

    def _path(self, place: str) -> Path:
        return Path(os.path.abspath(self.installer.folder / os.path.expanduser(place)))

    def _is_heeded(self, place: str) -> bool:
        """Whether a source counts. pip passes over a missing folder, and plain HTTP to an untrusted host."""
        if "://" not in place:
            return os.path.exists(self._path(place))
        if not place.startswith("http://") or _LOOPBACK.fullmatch(host_of(place)):
            return True
        return not self.as_pip or Trust(insecure_hosts=tuple(self.trusted_hosts)).is_insecure(place)


def expanded(text: str) -> str:
    """Fill in the ``${VARIABLES}`` that are set, as pip does."""
    return re.sub(r"\$\{(\w+)\}", lambda name: os.environ.get(name[1], name[0]), text)


def indexes_of(installer: Installer, lines: Sequence[Line]) -> Indexes:
    """Read the installer's configuration and flags, and then the lines of options that it is given."""
    flags, as_pip = installer.flags, installer.uv is None
    found = _parse(flags)
    for option in (option for line in filter(installer.heeds, lines) for option in line.options):
        if option.name in ("--constraint", "--requirement"):
            continue
        # In a file, it also ends pip's use of the extra indexes that were named before.
        if option.name == "--index-url" and as_pip:
            found.extra = []
        flags.append(option.name)
        found = _parse([f"{option.name}={expanded(option.value)}" if option.value else option.name], found)

    names = [flag.partition("=")[0] for flag in flags]
    variables = {} if as_pip else os.environ
    if as_pip:
        # pip takes the best release of all its indexes.
        found.strategy = "unsafe-best-match"
    return Indexes(
        installer=installer,
        as_pip=as_pip,
        main=found.main,
        extra=list(dict.fromkeys(found.extra)),
        find_links=list(dict.fromkeys(found.find_links)),
        constraints=[*found.constraints, *variables.get("UV_CONSTRAINT", "").split()],
        overrides=[*found.overrides, *variables.get("UV_OVERRIDE", "").split()],
        cutoff=found.cutoff or variables.get("UV_EXCLUDE_NEWER"),
        switches=list(dict.fromkeys(_switches(names, found))),
        retries=found.retries,
        trusted_hosts=[*configured_trust(os.environ).insecure_hosts, *found.trusted_hosts],
        upgrades=not set(names).isdisjoint(_UPGRADING),
        unusual=next(filter(_UNUSUAL.fullmatch, names), None),
        elsewhere=next(filter(_ELSEWHERE.fullmatch, names), None),
    )


def _switches(names: Sequence[str], found: argparse.Namespace) -> Iterator[str]:
    yield from (uvs for theirs, uvs in _SWITCHES.items() if theirs in names)
    for flag in _VALUED:
        for values in getattr(found, flag):
            yield from (f"{flag}={value}" for value in values.split(","))
    if found.cutoff:
        yield f"--exclude-newer={found.cutoff}"
    if found.keyring in ("import", "subprocess"):
        yield "--keyring-provider=subprocess"
    if found.strategy:
        yield f"--index-strategy={found.strategy}"


def _parse(flags: Sequence[str], earlier: argparse.Namespace | None = None) -> argparse.Namespace:
    """Read the flags of pip and uv that have values. The installer will say what is wrong with any."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    single = functools.partial(parser.add_argument, nargs="?")
    several = functools.partial(parser.add_argument, action="extend", nargs="*", default=[])
    single("-i", "--index-url", "--pypi-url", "--default-index", dest="main")
    single("--index-strategy", dest="strategy")
    single("--exclude-newer", "--uploaded-prior-to", dest="cutoff")
    single("--retries")
    single("--keyring-provider", dest="keyring")
    several("--extra-index-url", "--index", dest="extra")
    several("-f", "--find-links")
    several("-c", "--constraints", "--constraint")
    several("--overrides", "--override")
    several("--trusted-host", "--allow-insecure-host", dest="trusted_hosts")
    for flag in _VALUED:
        several(flag, dest=flag)
    return parser.parse_known_args(flags, earlier)[0]
