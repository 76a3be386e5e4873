"""The distributions on an interpreter's path, read from their files."""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Iterator, Mapping

import attrs
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from agent_torch.environment.interpreter import Interpreter, inspect_interpreter
from agent_torch.environment.receipts import receipt_in
from agent_torch.model.contents import KERNEL_FILES, Kernels, kernels_in, parse_backend
from agent_torch.model.requires import metadata_fields
from agent_torch.model.stand_in import STAND_IN_SUMMARY
from agent_torch.model.versions import backend_named
from agent_torch.model.wheel import Installed

# An interrupted pip leaves ~orch-2.1.dist-info behind.
_METADATA_FOLDER = re.compile(r"(?!~).*(\.dist-info|egg-info)", re.IGNORECASE)
# The constructor of c10::Error takes a std::string, whose mangled name depends on the ABI.
_ERROR_CONSTRUCTOR = re.compile(rb"_ZN3c105ErrorC[12]ENS_14SourceLocationE(?:RK)?(Ss|NSt7__cxx11)")


@attrs.frozen
class Distribution:
    """An installed distribution, and its ``.dist-info`` or ``.egg-info``."""

    installed: Installed
    info: Path
    is_stand_in: bool = False

    @property
    def folder(self) -> Path:
        """The entry of ``sys.path`` that holds it."""
        return self.info.parent

    @property
    def is_egg(self) -> bool:
        return self.info.suffix != ".dist-info"

    @property
    def needs_its_installer(self) -> bool:
        """Whether it is an egg, or a seed that virtualenv has linked in. We cannot remove those."""
        return self.is_egg or (self.info.is_symlink() and self.info.with_suffix(".virtualenv").exists())


def distributions(interpreter: Interpreter) -> dict[str, Distribution]:
    """Read the real distributions, by normalised name. The first on the path wins, as for imports."""
    found: dict[str, Distribution] = {}
    for distribution in all_distributions(interpreter):
        if not distribution.is_stand_in:
            found.setdefault(distribution.installed.name, distribution)
    return found


def all_distributions(interpreter: Interpreter) -> Iterator[Distribution]:
    """Read them in the order of the path, hidden ones too. Like pip, we skip broken metadata."""
    prefix = Path(os.path.realpath(interpreter.prefix))
    for folder in interpreter.path:
        inherited = interpreter.is_virtual and prefix not in Path(os.path.realpath(folder)).parents
        infos = metadata_folders(folder)
        yield from filter(None, (read_distribution(info, inherited=inherited) for info in infos))


def read_distribution(info: Path, *, inherited: bool = False) -> Distribution | None:
    text = text_if_any(info / "METADATA") or text_if_any(info / "PKG-INFO") or text_if_any(info)
    fields = metadata_fields(text)
    try:
        name, version = canonicalize_name(fields["name"][0]), Version(fields["version"][0])
    except (IndexError, InvalidVersion):
        return None
    requires = tuple(fields["requires-dist"]) or _egg_requires(info)
    package = Installed(
        name=name,
        version=version,
        url=_direct_url(info),
        inherited=inherited,
        requires=requires,
        receipt=receipt_in(info),
    )
    if fields["summary"] == [STAND_IN_SUMMARY]:
        return Distribution(package, info, is_stand_in=True)
    return Distribution(_with_backend(package, info.parent / "torch") if name == "torch" else package, info)


def _egg_requires(info: Path) -> tuple[str, ...]:
    """Read what an ``.egg-info`` of an older setuptools keeps in a file of its own."""
    if not os.path.isfile(info / "requires.txt"):
        return ()
    import importlib.metadata

    with contextlib.suppress(OSError, ValueError):
        return tuple(importlib.metadata.PathDistribution(info).requires or ())
    return ()


def installed_packages(python: str | None, environ: Mapping[str, str] | None = None) -> dict[str, Installed]:
    """Read what an interpreter can import, by normalised name. Nothing is imported for that."""
    found = distributions(inspect_interpreter(python, environ))
    return {name: distribution.installed for name, distribution in found.items()}


def metadata_folders(folder: str | Path) -> list[Path]:
    try:
        names = sorted(os.listdir(folder or "."))
    except OSError:
        return []
    return [Path(folder, name) for name in names if _METADATA_FOLDER.fullmatch(name)]


def _direct_url(info: Path) -> str:
    try:
        return str(json.loads(text_if_any(info / "direct_url.json"))["url"]).partition("#")[0]
    except (KeyError, TypeError, ValueError):
        return ""


def _with_backend(torch: Installed, package: Path) -> Installed:
    backend = parse_backend(text_if_any(package / "version.py")) or backend_named(torch.version.local or "")
    cxx11_abi = _cxx11_abi(package / "lib" / "libc10.so")
    return attrs.evolve(torch, backend=backend, cxx11_abi=cxx11_abi, folder=package.parent)


def kernels_of(torch: Installed) -> Kernels | None:
    """Read an installed torch's kernels from its files."""
    for path in [torch.folder / name for name in KERNEL_FILES] if torch.folder else ():
        with contextlib.suppress(OSError), open(path, "rb") as library:
            return kernels_in(iter(lambda: library.read(1 << 20), b""), torch.backend)
    return None


def _cxx11_abi(libc10: Path) -> bool | None:
    try:
        constructor = _ERROR_CONSTRUCTOR.search(libc10.read_bytes())
    except OSError:
        return None
    return constructor[1] != b"Ss" if constructor else None


def text_if_any(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""
