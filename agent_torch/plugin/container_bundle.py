"""The folder that a container gets the plugin from: a copy of the host's own, and of what that imports."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Iterator, Mapping

from packaging.specifiers import SpecifierSet

from agent_torch.environment.uv import uv_program
from agent_torch.model.errors import CheckError

LAUNCHER = Path("agent_torch", "plugin", "scripts", "launch.py")
# The modules of each distribution. They are pure Python, and setup.cfg holds them to releases for 3.8.
# The agent brings requests, and only the command line reads HOCON and YAML.
CARRIED = {
    "attrs": ("attr", "attrs"),
    "charset-normalizer": ("charset_normalizer",),
    "furl": ("furl",),
    "orderedmultidict": ("orderedmultidict",),
    "packaging": ("packaging",),
    "six": ("six",),
    "tomli": ("tomli",),
}
_OLDEST_PYTHON = "3.8.0"
_COMPILED = (".pyc", ".pyd", ".so")
_UNUSED_SECONDS = 30 * 24 * 3600


def too_new() -> list[str]:
    """List the carried distributions that do not run on the oldest Python, as after a later upgrade."""
    found = map(importlib.metadata.metadata, CARRIED)
    return [
        f"{metadata['Name']} {metadata['Version']}"
        for metadata in found
        if _OLDEST_PYTHON not in SpecifierSet(" ".join(metadata.get_all("Requires-Python") or ()))
    ]


def bundle_in(parent: Path) -> Path:
    """Find the bundle of what is installed now, or make it. Raises OSError and AgentTorchError."""
    files = _files()
    states = [(name, path.stat().st_size, path.stat().st_mtime_ns) for name, path in sorted(files.items())]
    bundle = parent / f"plugin-{hashlib.sha256(ascii(states).encode()).hexdigest()[:16]}"
    if not all((bundle / name).exists() for name in files):
        _make(bundle, files)
    os.utime(bundle)
    for other in parent.glob("plugin-*"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(other)
    return bundle


def _files() -> Mapping[str, Path]:
    """Map each path in the bundle to its source."""
    files = {"bin/uv": Path(uv_program())}
    for modules in (("agent_torch",), *CARRIED.values()):
        for module in modules:
            files.update(_files_of(module))
    return files


def _files_of(module: str) -> Iterator[tuple[str, Path]]:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise CheckError(f"{module} is not installed on the host", "install clearml-agent-torch again")
    origin = Path(spec.origin)
    if not spec.submodule_search_locations:
        yield origin.name, origin
        return
    for folder, _, names in os.walk(origin.parent):
        for path in (Path(folder, name) for name in names if not name.endswith(_COMPILED)):
            yield path.relative_to(origin.parents[1]).as_posix(), path


def _make(bundle: Path, files: Mapping[str, Path]) -> None:
    """Copy the files so that any user can read them. The bundle appears whole, or not at all."""
    draft = Path(tempfile.mkdtemp(prefix="plugin-", dir=bundle.parent))
    try:
        for name, source in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, draft / name)
        for path in (draft, *draft.rglob("*")):
            path.chmod(0o755)
        if not all((bundle / name).exists() for name in files):
            shutil.rmtree(bundle, ignore_errors=True)
        # Another daemon may have been quicker.
        with contextlib.suppress(OSError):
            draft.rename(bundle)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
