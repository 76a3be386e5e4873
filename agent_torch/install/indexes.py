"""Where the task's own installer looks for packages, and asking uv which files it would take from there."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path
from typing import Iterable, Iterator, Mapping, Sequence

import attrs
from packaging.version import Version

from agent_torch.compat.tags import best_or_none
from agent_torch.environment.uv import run_uv, unconfigured_environ
from agent_torch.index.other_indexes import Release, wheels_of
from agent_torch.install.installer import Installer, requirements_file
from agent_torch.model.line import Line, Option, option_line, requirement_line
from agent_torch.model.requires import Need
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Wheel
from agent_torch.model.worker import Worker
from agent_torch.net.hosts import host_of
from agent_torch.net.trust import Trust, configured_trust, proxy_variables

# With these, the installer does something else than put a project's best wheel into the environment.
_UNUSUAL = re.compile(
    r"-t|--(target|prefix|root|user|platform|abi|implementation|python-(version|platform)|no-deps"
    r"|no-dependencies|no-binary|dry-run|uploaded-prior-to|exclude-newer|overrides?|torch-backend"
    r"|use-feature|isolated|config-file|no-config)"
)
_UV_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")
_PIN = re.compile(r"^([\w.-]+)==(\S+)\n\s+# from (\S+)", re.MULTILINE)
_SWITCHES = {"--no-index": "--no-index", "--pre": "--prerelease=allow"}
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|::1")


@attrs.frozen(kw_only=True)
class Indexes:
    """An installer's settings, as far as they decide which file it takes.

    unusual: the first of its flags that only the installer itself can honour.
    """

    installer: Installer
    main: str | None = None
    extra: Sequence[str] = ()
    find_links: Sequence[str] = ()
    constraints: Sequence[str] = ()
    strategy: str | None = None
    switches: Sequence[str] = ()
    variables: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    trusted_hosts: Sequence[str] = ()
    unusual: str | None = None

    @property
    def urls(self) -> list[str]:
        """They may hold the credentials that their files need."""
        in_variables = " ".join(self._environ().get(name, "") for name in _UV_INDEX_VARIABLES).split()
        places = (
            self.main,
            *self.extra,
            *self.find_links,
            *(re.sub(r"^[\w.-]+=", "", each) for each in in_variables),
        )
        return [url for url in places if url and "://" in url]

    def find(
        self, needs: Iterable[Need], lines: Sequence[Line], worker: Worker, settings: Settings, scratch: Path
    ) -> list[Wheel]:
        """The wheel for each project that has one, within the constraints among ``lines``. Raises UvError.

        uv tells the release and its index. It would tell the file only with a hash, and download it for that.
        """
        asked = [requirement_line(need.name, str(need.versions)) for need in needs]
        flags = ["--no-deps", "--no-annotate", "--emit-index-annotation", f"--cache-dir={scratch / 'uv'}"]
        answer = self.compile([*asked, *(line for line in lines if line.constraint)], flags, scratch)
        releases = [Release(name, Version(version), source) for name, version, source in _PIN.findall(answer)]
        return list(filter(None, (best_or_none(wheels, worker) for wheels in wheels_of(releases, settings))))

    def compile(self, lines: Sequence[Line], flags: Sequence[str], scratch: Path) -> str:
        """Have uv pin the lines against these indexes, and return its requirements. Raises UvError."""
        command = ["pip", "compile", "--quiet", "--python", self.installer.python, *flags]
        switches = [each for each in self.switches if each not in flags]
        command += [*switches, *([f"--index-strategy={self.strategy}"] if self.strategy else [])]
        listed = requirements_file([*map(option_line, self._options()), *lines], scratch)
        return run_uv([*command, listed], self._environ())

    def _options(self) -> Iterator[Option]:
        sources = {
            "--index-url": filter(None, [self.main]),
            "--extra-index-url": filter(self._is_heeded, self.extra),
            "--find-links": filter(self._is_heeded, self.find_links),
            "--constraint": self.constraints,
        }
        for name, places in sources.items():
            for place in places:
                yield Option(name, place if "://" in place else self._path(place).as_uri())

    def _path(self, place: str) -> Path:
        return (self.installer.folder / os.path.expanduser(place)).absolute()

    def _is_heeded(self, place: str) -> bool:
        """pip passes over a folder that is not there, and plain HTTP to a host that it does not trust."""
        if "://" not in place:
            return os.path.exists(self._path(place))
        if self.installer.is_uv or not place.startswith("http://") or _LOOPBACK.fullmatch(host_of(place)):
            return True
        return Trust(insecure_hosts=tuple(self.trusted_hosts)).is_insecure(place)

    def _environ(self) -> dict[str, str]:
        environ = dict(os.environ) if self.installer.is_uv else unconfigured_environ()
        environ.update({**proxy_variables(configured_trust(os.environ)), **self.variables})
        if self.trusted_hosts:
            environ["UV_INSECURE_HOST"] = " ".join(self.trusted_hosts)
        return environ


def indexes_of(installer: Installer, lines: Sequence[Line]) -> Indexes:
    """Read the installer's configuration and flags, and then the options among the lines that it is given."""
    flags = list(installer.flags)
    found, variables = _parse(flags), {}
    if installer.is_uv:
        # uv's flags outrank its variables, and those outrank a file's options.
        variables = {"UV_DEFAULT_INDEX": found.main or "", "UV_EXTRA_INDEX_URL": " ".join(found.extra)}
        found.main, found.extra = None, []
    heeded = [line for line in lines if line.is_options and installer.heeds(line)]
    for option in (option for line in heeded for option in line.options):
        # In a file, it also ends pip's use of the extra indexes that were named before.
        if option.name == "--index-url" and not installer.is_uv:
            found.extra = []
        value = re.sub(r"\$\{(\w+)\}", lambda name: os.environ.get(name[1], name[0]), option.value)
        flags.append(option.name)
        found = _parse([f"{option.name}={value}" if value else option.name], found)
    return Indexes(
        installer=installer,
        main=found.main,
        extra=found.extra,
        find_links=found.find_links,
        constraints=found.constraints,
        strategy=found.strategy if installer.is_uv else "unsafe-best-match",
        switches=[uvs for theirs, uvs in _SWITCHES.items() if theirs in flags],
        variables={name: value for name, value in variables.items() if value},
        trusted_hosts=[*configured_trust(os.environ).insecure_hosts, *found.trusted_hosts],
        unusual=next(filter(_UNUSUAL.fullmatch, (flag.partition("=")[0] for flag in flags)), None),
    )


def _parse(flags: Sequence[str], earlier: argparse.Namespace | None = None) -> argparse.Namespace:
    """Read the flags that pip and uv have for sources. The installer will say what is wrong with any."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-i", "--index-url", "--pypi-url", "--default-index", dest="main", nargs="?")
    parser.add_argument("--index-strategy", dest="strategy", nargs="?")
    lists = {
        "extra": ["--extra-index-url", "--index"],
        "find_links": ["-f", "--find-links"],
        "constraints": ["-c", "--constraint", "--constraints"],
        "trusted_hosts": ["--trusted-host", "--allow-insecure-host"],
    }
    for field, names in lists.items():
        parser.add_argument(*names, dest=field, action="extend", nargs="*", default=[])
    return parser.parse_known_args(flags, earlier)[0]
