"""A wheel, unpacked and compiled once by uv, which then links it into each environment.

Each wheel has a uv cache of its own, so it can be measured and removed alone. uv's layout is its own
business: we look only at trees that it has linked from there, and whose files are therefore the same.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import time
from pathlib import Path
from typing import BinaryIO, Iterator, NamedTuple

from packaging.utils import parse_wheel_filename

from agent_torch.environment.distributions import metadata_folders, read_distribution
from agent_torch.environment.interpreter import Interpreter
from agent_torch.environment.uv import UvError, run_uv, unconfigured_environ, uv_version
from agent_torch.model.files import write_atomically
from agent_torch.model.wheel import Installed

# The layout's version is in the folder's name.
PREFIX = "unpacked-1-"
_SEAL = "seal.json"


class Seal(NamedTuple):
    """The state of the trees when they were made. ``size`` is what the whole folder takes on disk."""

    fingerprint: str
    size: int


def seal_of(folder: Path) -> Seal | None:
    try:
        row = json.loads((folder / _SEAL).read_bytes())
        return Seal(row["fingerprint"], int(row["size"]))
    except (OSError, ValueError, TypeError, KeyError):
        return None


class Unpacked:
    """The unpacked form of a stored wheel, for one Python. Hold the wheel's lock to change or link it."""

    def __init__(self, wheel: Path, interpreter: Interpreter) -> None:
        self._wheel, self._interpreter = wheel, interpreter
        self._name, self._version, *_ = parse_wheel_filename(wheel.name)
        # Where any of these differs, uv would unpack the wheel again, out of our sight.
        identity = ascii((str(wheel), wheel.stat().st_ctime_ns, uv_version()))
        self._folder = wheel.parents[1] / f"{PREFIX}{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
        python = f"{interpreter.implementation}-{interpreter.version.rpartition('.')[0]}"
        self._tree = self._folder / "trees" / (python + "t" * interpreter.free_threaded)
        self._bytecode: list[str] = []

    @property
    def is_sealed(self) -> bool:
        return seal_of(self._folder) is not None

    @property
    def has_this_python(self) -> bool:
        return self._tree.is_dir()

    @property
    def package(self) -> Installed:
        """What the environment will hold."""
        for distribution in filter(None, map(read_distribution, metadata_folders(self._tree))):
            if distribution.installed.name == self._name:
                return distribution.installed
        raise UvError(f"{self._wheel.name} has no metadata for {self._name}")

    def is_intact(self) -> bool:
        """Whether every file is as uv left it. A task that writes to a linked file writes here too."""
        seal = seal_of(self._folder)
        if seal is None or seal.fingerprint != self._survey():
            return False
        os.utime(self._folder / _SEAL)
        return True

    def remove(self) -> None:
        _remove(self._folder)

    def remove_others(self, *, unused_for: float) -> None:
        """Remove the forms of another uv or another mount."""
        for folder in self._folder.parent.glob(f"{PREFIX}*"):
            seal = folder / _SEAL
            if folder != self._folder and (
                not seal.exists() or time.time() - seal.stat().st_mtime >= unused_for
            ):
                _remove(folder)

    def make(self, lock: BinaryIO) -> None:
        (self._folder / _SEAL).unlink(missing_ok=True)
        # Bytecode that goes by its source's hash stays valid in a copy, and gives way to an edit.
        environ = {**unconfigured_environ(), "PYC_INVALIDATION_MODE": "CHECKED_HASH"}
        options = ["--target", self._tree, "--link-mode=hardlink", "--compile-bytecode"]
        run_uv([*self._install_command, *self._base_python, *options], environ, lock=lock)
        sizes = {status.st_ino: status.st_size for _, status in _files_in(str(self._folder))}
        seal = Seal(self._survey(), sum(sizes.values()))
        write_atomically(self._folder / _SEAL, json.dumps(seal._asdict()).encode())

    def link(self) -> tuple[Path, list[str]]:
        """Install it. Returns its ``.dist-info``, and its bytecode by paths that start at site-packages."""
        # uv copies where it cannot link.
        copies = os.environ.get("UV_LINK_MODE") in ("copy", "clone")
        mode = os.environ["UV_LINK_MODE"] if copies else "hardlink"
        # uv starts any Python that is new to a cache, as a venv's is. Only scripts need to know that one.
        place = [*self._base_python, "--prefix", self._interpreter.prefix]
        if any((self._tree / folder).exists() for folder in ("bin", "Scripts")):
            place = ["--python", self._interpreter.executable]
        run_uv([*self._install_command, *place, f"--link-mode={mode}"], unconfigured_environ())
        info = self._linked_info()
        return info, [path for path in self._bytecode if self._add_bytecode(path, info.parent, copies)]

    def _linked_info(self) -> Path:
        """Some systems keep compiled packages in a site-packages of their own."""
        names = [each.name for each in metadata_folders(self._tree) if each.suffix == ".dist-info"]
        for site in (self._interpreter.site_packages, self._interpreter.platform_packages):
            for info in (Path(site, name) for name in names):
                if info.is_dir():
                    return info
        raise UvError(f"uv has not installed {self._name} where it is looked for")

    @property
    def _install_command(self) -> list[object]:
        source = ["--offline", "--no-index", "--find-links", self._wheel.parent.as_uri()]
        options = ["--quiet", "--no-deps", "--cache-dir", self._folder / "uv"]
        return ["pip", "install", *options, *source, f"{self._name}=={self._version}"]

    @property
    def _base_python(self) -> list[str]:
        return ["--python", os.path.realpath(self._interpreter.executable)]

    def _add_bytecode(self, path: str, site: Path, copies: bool) -> bool:
        """uv keeps none in its cache. False for that of a script or a data file, which lies elsewhere."""
        source, target = os.path.join(self._tree, path), os.path.join(site, path)
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(os.path.dirname(target))
        except FileNotFoundError:
            return False
        with contextlib.suppress(FileNotFoundError):
            os.unlink(target)
        try:
            (shutil.copyfile if copies else os.link)(source, target)
        except OSError:
            shutil.copyfile(source, target)
        return True

    def _survey(self) -> str:
        """List the bytecode, and return the trees' fingerprint."""
        trees, own = str(self._tree.parent), os.path.join(self._tree, "")
        files = sorted((path, s.st_size, s.st_mtime_ns, s.st_mode) for path, s in _files_in(trees))
        compiled = (path for path, *_ in files if path.endswith(".pyc") and "__pycache__" in path)
        self._bytecode = [path[len(own) :] for path in compiled if path.startswith(own)]
        return hashlib.sha256(ascii(files).encode()).hexdigest()


def _remove(folder: Path) -> None:
    if folder.exists():
        (folder / _SEAL).unlink(missing_ok=True)
        shutil.rmtree(folder)


def _files_in(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    waiting = [folder] if os.path.isdir(folder) else []
    while waiting:
        with os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                else:
                    yield entry.path, entry.stat(follow_symlinks=False)
