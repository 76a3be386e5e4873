"""What the host gives its containers: the plugin, the store, and the files that the settings name.

The plugin comes as a bundle: a copy of the host's own, of what that imports, and of its uv.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import importlib.metadata
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path, PurePosixPath
from typing import Any, Iterator, Mapping, Sequence
from urllib.parse import quote

import attrs
from packaging.specifiers import SpecifierSet

from agent_torch.downloads.intake import Intake
from agent_torch.downloads.store_folder import StoreFolder
from agent_torch.downloads.unpacked import compile_later
from agent_torch.environment.interpreter import inspect_interpreter
from agent_torch.environment.pythons import Fetcher, installed_pythons
from agent_torch.environment.trees import Tree
from agent_torch.environment.uv import uv_program
from agent_torch.index.table_facts import facts_path
from agent_torch.model.errors import CheckError
from agent_torch.model.files import local_path, write_atomically
from agent_torch.model.findings import Code
from agent_torch.model.settings import Settings
from agent_torch.model.versions import dotted
from agent_torch.plugin.log import optional, say
from agent_torch.settings import layers

# The launcher must know these two without the plugin, so it has its own. A test holds them equal.
OLDEST_PYTHON = (3, 8)
MOUNTS = PurePosixPath("/.agent-torch")
LAUNCHER_INSIDE = str(MOUNTS / "launch.py")
_FILE_KEYS = ("worker", "table")
_LOCATION_KEYS = (
    "index_url",
    "storage_url",
    "find_links",
    "extensions_url",
    "extension_indexes",
    "python_url",
)
_POLL_SECONDS = 1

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
_COMPILED = (".pyc", ".pyd", ".so")
_UNUSED_SECONDS = 30 * 24 * 3600


class ContainerHost:
    """``host_mount`` is the agent's ``ENGINE:OWN``, for a daemon that itself runs in a container."""

    def __init__(self, settings: Settings, host_mount: str) -> None:
        self._engines_top, _, self._own_top = host_mount.partition(":")
        if self._for_engine(Path(settings.cache_dir)) is None:
            settings = attrs.evolve(settings, cache_dir=os.path.join(self._own_top, "agent-torch"))
        self.settings = settings
        self._folder = Path(settings.cache_dir, f"containers-{os.getuid() if os.name == 'posix' else 0}")
        self._intake = Intake(settings, self._folder, say)
        self._folders: dict[Path, PurePosixPath] = {}
        self._bundle: Path | None = None
        self._launcher: Path | None = None
        self._compilers: dict[str, str | None] = {}
        self._uncompiled: list[tuple[str, Sequence[Tree]]] = []
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def prepare(self) -> None:
        """Make the folders that containers mount. Raises OSError and AgentTorchError."""
        # Containers may write in the outbox as any user, so nobody else on the host may reach it.
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        StoreFolder(self.settings).root.mkdir(exist_ok=True)
        for folder, mode in ((self._intake.outbox, 0o777), (self._folder / "files", 0o755)):
            folder.mkdir(exist_ok=True)
            # A container's root may have made itself the owner.
            with contextlib.suppress(PermissionError):
                folder.chmod(mode)
        # Once only: after an upgrade, a daemon that still runs goes on with its own version.
        if not (self._bundle and (self._bundle / LAUNCHER).exists()):
            self._bundle = bundle_in(self._folder)
        os.utime(self._bundle)

    def mounts(self, config_file: Path) -> list[str]:
        """List docker's arguments, once ``prepare`` and ``block_for`` have run.

        config_file: the agent's, which it mounts too.
        """
        assert self._bundle
        read_only = {
            self._launcher_near(config_file, self._bundle / LAUNCHER): LAUNCHER_INSIDE,
            self._bundle: MOUNTS / "plugin",
            StoreFolder(self.settings).root: MOUNTS / "store",
            self._folder / "files": MOUNTS / "files",
            **self._folders,
        }
        volumes = [f"{self._for_engine(source)}:{target}:ro" for source, target in read_only.items()]
        volumes.append(f"{self._for_engine(self._intake.outbox)}:{MOUNTS}/outbox")
        return [word for volume in volumes for word in ("-v", volume)]

    def _launcher_near(self, config_file: Path, original: Path) -> Path:
        """Put the launcher where the engine is sure to see it, so that it can tell if the rest is missing."""
        if self._own_top:
            return original
        if not (self._launcher and self._launcher.exists()):
            descriptor, name = tempfile.mkstemp(prefix=".agent-torch.", suffix=".py", dir=config_file.parent)
            with open(descriptor, "wb") as file:
                file.write(original.read_bytes())
            self._launcher = Path(name)
            self._launcher.chmod(0o644)
            atexit.register(self._launcher.unlink, missing_ok=True)
        return self._launcher

    def block_for(self, config: Any) -> dict[str, object]:
        """Write our settings for a container: with the host's variables, and its own paths to the files."""
        section = layers.package_manager_section(config)
        variables = (entry for entry in layers.from_variables(os.environ) if str(entry.value or "").strip())
        block = {entry.field: entry.value for entry in (*layers.from_block(section), *variables)}
        block.pop("cache_dir", None)
        self._folders = {}
        for key in block.keys() & _FILE_KEYS:
            block[key] = self._copied(getattr(self.settings, key))
        for key in block.keys() & _LOCATION_KEYS:
            value = getattr(self.settings, key)
            block[key] = list(map(self._mounted, value)) if isinstance(value, tuple) else self._mounted(value)
        return block

    def _copied(self, name: str | None) -> str | None:
        """Copy a small file to where any user of a container can read it. Any other name stays."""
        if not (name and os.path.isfile(name)):
            return name
        path = Path(os.path.abspath(name))
        folder = self._folder / "files" / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
        for source in (path, facts_path(path)):
            copy = folder / source.name
            if source.exists():
                write_atomically(copy, source.read_bytes())
                copy.chmod(0o644)
            else:
                copy.unlink(missing_ok=True)
        return str(MOUNTS / "files" / folder.name / path.name)

    def _mounted(self, location: str | None) -> str | None:
        """Mount a folder of the host's. One that the host lacks may be the image's, so its name stays."""
        if not location:
            return location
        path = local_path(location) if "://" in location else Path(location)
        if path is None or not path.exists():
            return location
        if self._for_engine(path) is None or ":" in str(path):
            say(f"warning: docker cannot mount {path}, so containers must have it by other means")
            return location
        # Under a folder of ours, where it hides nothing of the image's and meets no other mount.
        target = self._folders[path] = MOUNTS.joinpath("host", *path.parts[1:])
        return f"file://{quote(str(target))}" if "://" in location else str(target)

    def _for_engine(self, path: Path) -> str | None:
        """Spell a path as the engine knows it. None for one that only the daemon's own container has."""
        if not self._own_top:
            return str(path)
        if Path(self._own_top) not in (path, *path.parents):
            return None
        return str(Path(self._engines_top, path.relative_to(self._own_top)))

    def take_in(self) -> None:
        """Store what earlier containers have downloaded, and from now on what others do."""
        self._take_in()
        if not self._watcher.is_alive():
            self._watcher.start()

    def _take_in(self) -> None:
        with optional("store what containers have downloaded"):
            self._uncompiled.extend(self._intake.take_in().items())

    def _watch(self) -> None:
        """Keep taking wheels in. A task may run for days, and the next one start beside it."""
        while True:
            time.sleep(_POLL_SECONDS)
            if self._intake.has_offers():
                self._take_in()
            while self._uncompiled:
                with optional("compile the store's wheels for containers"):
                    self._compile(*self._uncompiled.pop())

    def _compile(self, version: str, trees: Sequence[Tree]) -> None:
        """Compile with a Python of the host's, as nobody could check the bytecode of a container."""
        release = version.rpartition(".")[0]
        if release not in self._compilers:
            python = self._compilers[release] = self._python_of(release)
            if python:
                command = [python, "-I", "-S", "-m", "compileall", "-qq", str(self._bundle)]
                subprocess.run(command, stdin=subprocess.DEVNULL, check=False)
        if python := self._compilers[release]:
            compile_later(trees, attrs.evolve(inspect_interpreter(), executable=python, version=version))

    def _python_of(self, release: str) -> str | None:
        if release == f"{sys.version_info.major}.{sys.version_info.minor}":
            return sys.executable
        found, fetcher = next(installed_pythons(release), None), Fetcher(self.settings)
        with optional(f"fetch Python {release}"):
            if not found and release in fetcher.releases():
                fetcher.fetch(release)
                found = next(installed_pythons(release), None)
        if not found:
            loss = f"containers with Python {release} compile what they import, as the host lacks that Python"
            say(Code.CACHE_UNUSABLE.note(f"{loss}\nhint: install it, and restart the daemon"))
        return found[1] if found else None


def too_new() -> list[str]:
    """List the carried distributions that do not run on the oldest Python, as after a later upgrade."""
    found = []
    for name in CARRIED:
        # What counts is the module, which a system's package may bring without its metadata.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            metadata = importlib.metadata.metadata(name)
            pythons = SpecifierSet(" ".join(metadata.get_all("Requires-Python", ())))
            if dotted(OLDEST_PYTHON) not in pythons:
                found.append(f"{metadata['Name']} {metadata['Version']}")
    return found


def bundle_in(parent: Path) -> Path:
    """Find the bundle of what is installed now, or make it. Raises OSError and AgentTorchError."""
    files = bundled_files()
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


def bundled_files() -> Mapping[str, Path]:
    """Map each path in the bundle to its source. Raises AgentTorchError if one is missing."""
    files = {"bin/uv": Path(uv_program())}
    for module in itertools.chain(["agent_torch"], *CARRIED.values()):
        files.update(_files_of(module))
    return files


def _files_of(name: str) -> Iterator[tuple[str, Path]]:
    try:
        module = importlib.import_module(name)
    except ImportError:
        hint = "install clearml-agent-torch again"
        raise CheckError(f"{name} is not installed on the host", hint) from None
    # Only `__path__` tells a package: furl overwrites its `__file__` and `__spec__` with a submodule's.
    folders = list(getattr(module, "__path__", ()))
    if not folders:
        yield f"{name}.py", Path(str(module.__file__))
        return
    package = Path(folders[0])
    for folder, subfolders, filenames in os.walk(package):
        # Another process may be writing there.
        subfolders[:] = set(subfolders) - {"__pycache__"}
        for path in (Path(folder, filename) for filename in filenames if not filename.endswith(_COMPILED)):
            yield path.relative_to(package.parent).as_posix(), path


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
