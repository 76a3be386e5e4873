"""The distributions on an interpreter's path, read from their files."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Mapping

import attrs
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from agent_torch.environment.interpreter import Interpreter, inspect_interpreter
from agent_torch.model.backend import CPU, Backend, backend_named, numbers
from agent_torch.model.wheel import Installed

_ASSIGNMENT = re.compile(r"""^(\w+)[ \t]*(?::[^=\n]+)?=[ \t]*['"]([^'"\n]+)['"]""", re.MULTILINE)
# A build reads the environment several times, and email.parser is slow on licences and classifiers.
_FIELD = re.compile(r"\n(name|version|requires-dist):(.*(?:\n[ \t].*)*)", re.IGNORECASE | re.ASCII)
# The constructor of c10::Error takes a std::string, whose mangled name depends on the ABI.
_ERROR_CONSTRUCTOR = re.compile(rb"_ZN3c105ErrorC[12]ENS_14SourceLocationE(?:RK)?(Ss|NSt7__cxx11)")


@attrs.frozen
class Distribution:
    """An installed distribution, and its ``.dist-info`` or ``.egg-info``."""

    installed: Installed
    info: Path

    @property
    def folder(self) -> Path:
        """The entry of ``sys.path`` that holds it."""
        return self.info.parent


def distributions(interpreter: Interpreter) -> dict[str, Distribution]:
    """By normalised name. The first on the path wins, as for imports; like pip, we skip broken metadata."""
    found: dict[str, Distribution] = {}
    for folder in interpreter.path:
        infos = _metadata_in(folder)
        inherited = bool(infos) and interpreter.is_virtual and not _is_within(folder, interpreter.prefix)
        for info in infos:
            installed = _read_metadata(info, inherited)
            if installed and installed.name not in found:
                if installed.name == "torch":
                    installed = _with_build(installed, info.parent / "torch")
                found[installed.name] = Distribution(installed, info)
    return found


def installed_packages(python: str | None, environ: Mapping[str, str] | None = None) -> dict[str, Installed]:
    """What an interpreter can import, by normalised name. It is read from files: nothing is imported."""
    found = distributions(inspect_interpreter(python, environ))
    return {name: distribution.installed for name, distribution in found.items()}


def _is_within(path: str, folder: str) -> bool:
    return Path(os.path.realpath(folder)) in Path(os.path.realpath(path)).parents


def _metadata_in(folder: str) -> list[Path]:
    try:
        names = [
            name for name in os.listdir(folder or ".") if name.lower().endswith((".dist-info", "egg-info"))
        ]
    except OSError:
        return []
    # An interrupted pip leaves ~orch-2.1.dist-info behind.
    return [Path(folder, name) for name in sorted(names) if not name.startswith("~")]


def _read_metadata(info: Path, inherited: bool) -> Installed | None:
    text = _text(info / "METADATA") or _text(info / "PKG-INFO") or _text(info)
    found = _FIELD.findall("\n" + text.partition("\n\n")[0])
    fields = [(key.lower(), value.strip()) for key, value in found]
    first = dict(reversed(fields))
    try:
        version = Version(first.get("version", ""))
    except InvalidVersion:
        return None
    if not first.get("name"):
        return None
    return Installed(
        name=canonicalize_name(first["name"]),
        version=version,
        url=_direct_url(info),
        inherited=inherited,
        requires=tuple(value for key, value in fields if key == "requires-dist"),
    )


def _direct_url(info: Path) -> str | None:
    try:
        return str(json.loads(_text(info / "direct_url.json"))["url"]).partition("#")[0]
    except (KeyError, TypeError, ValueError):
        return None


def _with_build(torch: Installed, package: Path) -> Installed:
    backend = parse_backend(_text(package / "version.py")) or backend_named(torch.version.local or "")
    return attrs.evolve(torch, backend=backend, cxx11_abi=_cxx11_abi(package / "lib" / "libc10.so"))


def parse_backend(version_py: str) -> Backend | None:
    """The back end in ``torch/version.py``, which PyPI's builds name nowhere else::

    __version__ = '2.8.0+cu128'
    cuda: Optional[str] = '12.8'
    hip: Optional[str] = None
    """
    values = dict(_ASSIGNMENT.findall(version_py))
    if named := backend_named(values.get("__version__", "").partition("+")[2]):
        return named
    for key, kind in (("cuda", "cuda"), ("rocm", "rocm"), ("hip", "rocm")):
        if toolkit := re.match(r"[0-9]+\.[0-9]+", values.get(key, "")):
            return Backend(kind, numbers(toolkit[0]))
    if "xpu" in values:
        return Backend("xpu")
    return CPU if re.search(r"^cuda\b", version_py, re.MULTILINE) else None


def _cxx11_abi(libc10: Path) -> bool | None:
    try:
        constructor = _ERROR_CONSTRUCTOR.search(libc10.read_bytes())
    except OSError:
        return None
    return constructor[1] != b"Ss" if constructor else None


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""
