"""One package of conda's, in any of the ways in which conda and micromamba spell it."""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from agent_torch.model.credentials import excerpt
from agent_torch.model.errors import InputError
from agent_torch.model.versions import parse_versions

_SPEC = re.compile(r"(?:(?P<channel>\S*)::)?(?P<name>[\w.-]+)\s*(?P<rest>[^\[]*)(?:\[(?P<keys>.*)\])?")
_STEM = r"(?P<name>[\w.-]+)-(?P<version>[^-/=\s]+)-(?P<build>[^-/=\s]+)"
_FILE = re.compile(rf"(?P<channel>\S*)/{_STEM}\.(?:conda|tar\.bz2)(?:#\S*)?")
# `conda list --canonical`. The digit tells it from a name with hyphens.
_CANONICAL = re.compile(rf"(?P<channel>\S+/[\w-]+)::(?=\S+-\d[^-]*-[^-]+$){_STEM}")
_KEY = re.compile(r"""(\w+)=['"]?([^'"\]]+?)['"]?(?:,\s*(?=\w+=)|$)""")
_SERIES = re.compile(r"=?((?:\d{1,9}\.)*)(\d{1,9})(?:\.?\*)?")
_MAX_LENGTH = 1000
_MAX_GAP = 20


class Spec(NamedTuple):
    """``version`` is in conda's spelling. ``channel`` is the one that it is bound to, if any."""

    name: str
    version: str = ""
    build: str = ""
    channel: str = ""
    marker: str = ""

    @property
    def is_pips(self) -> bool:
        """Whether pip has installed it, and conda only lists it."""
        return self.build == "<pip>" or self.build.startswith("pypi")

    @property
    def versions(self) -> str | None:
        """Its versions in pip's spelling. None for one that pip cannot read, such as ``9d``."""
        choices = self.version.split("|")
        versions = _span(choices) or ",".join(map(self._clause, choices[-1].strip("()").split(",")))
        try:
            parse_versions(versions)
        except ValueError:
            return None
        return versions

    def _clause(self, clause: str) -> str:
        bare = clause.lstrip("=")
        if bare == "*":
            return ""
        if not bare[:1].isalnum():
            return bare
        # conda's `=1.2` is a prefix. With a build or a third number, it means one release.
        has_build = bool(self.build) and "*" not in self.build
        is_exact = clause.startswith("==") or has_build or not re.fullmatch(r"\d+(\.\d+)?", bare)
        return f"=={bare}" if is_exact and "*" not in bare else f"=={bare.rstrip('.*')}.*"


def read_spec(text: str, origin: str) -> Spec:
    """Read ``numpy``, ``numpy>=1.2``, ``numpy=1.26=py311_0``, ``numpy 1.26.* py311_0`` and their like."""
    if len(text) > _MAX_LENGTH:
        raise _unreadable(text, origin)
    if file := _FILE.fullmatch(unquote(text)) or _CANONICAL.fullmatch(text):
        return Spec(canonicalize_name(file["name"]), file["version"], file["build"], file["channel"])
    found = _SPEC.fullmatch(text)
    if not found:
        raise _unreadable(text, origin)
    rest = re.sub(r"([<>=!~,|])\s+|\s+(?=[,|])", r"\1", found["rest"].strip())
    # Only a table has the channel, in a fourth column.
    version, build, channel, *more = [*re.sub(r"(?<=[\w*])=", " ", rest, count=1).split(), "", "", ""]
    if any(more) or not re.fullmatch(r"([<>=!~(*\d][\w.*+!<>=~,|()]*|[\w.]*\d[\w.]*)?", version):
        raise _unreadable(text, origin)
    keys = dict(_KEY.findall(found["keys"] or ""))
    return Spec(
        name=canonicalize_name(found["name"]),
        version=keys.get("version", version).replace(" ", ""),
        build=keys.get("build", build),
        channel=keys.get("channel") or found["channel"] or channel,
    )


def _span(choices: Sequence[str]) -> str | None:
    """Spell ``2.1|2.3`` as ``>=2.1,<2.4,!=2.2.*``. pip has no "or", so of other choices the last counts."""
    series = list(filter(None, map(_SERIES.fullmatch, choices)))
    if len(choices) < 2 or len(series) < len(choices) or len({each[1] for each in series}) > 1:
        return None
    stem, numbers = series[0][1], sorted(int(each[2]) for each in series)
    first, last = numbers[0], numbers[-1]
    if last - first > _MAX_GAP:
        return None
    gaps = [f"!={stem}{number}.*" for number in range(first, last) if number not in numbers]
    return ",".join([f">={stem}{first}", f"<{stem}{last + 1}", *gaps])


def _unreadable(text: str, origin: str) -> InputError:
    return InputError(
        f"{origin}: cannot read the conda package `{excerpt(text)}`", "write it like `numpy=1.26`"
    )
