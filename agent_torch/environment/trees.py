"""A package that uv has installed under a prefix of its own, and copying it from there to an environment.

uv's own links would let one task edit another's code, and its copies would take gigabytes. So only large
binaries are shared here, and only where the file system cannot clone them. A container can neither clone nor
hard-link across its mounts, so there a symbolic link leads to the host's library, which it cannot write.
"""

from __future__ import annotations

import base64
import contextlib
import csv
import hashlib
import io
import json
import os
import re
import shlex
import shutil
import stat
import sys
import zipfile
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

import attrs

from agent_torch.environment.distributions import read_distribution, text_if_any
from agent_torch.environment.interpreter import Interpreter
from agent_torch.environment.receipts import RECEIPT_FILE, receipt_json
from agent_torch.model.credentials import without_secrets
from agent_torch.model.errors import InstallError
from agent_torch.model.files import write_atomically
from agent_torch.model.wheel import Installed, Receipt

_LARGE_BYTES = 1 << 20
_BINARY = re.compile(r"(\.(a|so(\.\d+)*|dll|dylib|pyd|lib|bc|co|hsaco)|[/\\]bin[/\\][^./\\]+)$")
_SHEBANG = re.compile(rb"#!(/bin/sh\n'''exec' .*\n' '''|/\S*python[\w.]*(?=\s))")
_LONGEST_SHEBANG = 127
_FICLONE = 0x40049409
# What the tree's own installer has noted is not true of the environment.
_INSTALLERS_NOTES = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json")


class File(NamedTuple):
    """A file of a tree. ``path`` starts at the tree's site-packages, as in a RECORD."""

    path: str
    size: int
    mtime_ns: int
    mode: int

    @property
    def is_shared(self) -> bool:
        """Whether it is a large binary, which programs load and do not edit."""
        return self.size >= _LARGE_BYTES and bool(_BINARY.search(self.path))

    @property
    def is_library(self) -> bool:
        """Whether it is shared and no program. One would look for its libraries where a link leads."""
        return self.is_shared and Path(self.path).parent.name != "bin"

    @property
    def is_script(self) -> bool:
        is_outside = self.path.startswith(os.pardir)
        return is_outside and self.size < _LARGE_BYTES and Path(self.path).parent.name == "bin"


@attrs.frozen
class Tree:
    """One package in its installed form, outside any environment.

    info: its ``.dist-info``.
    bytecode: the place for an archive of its compiled modules.
    is_borrowed: whether it lies in the host's store, as a container sees that.
    """

    info: Path
    package: Installed
    files: Sequence[File] = attrs.field(repr=False)
    bytecode: Path | None = None
    is_borrowed: bool = False

    @property
    def site(self) -> Path:
        return self.info.parent

    @property
    def fingerprint(self) -> str:
        """Changes whenever one of its files is written, added or removed."""
        return hashlib.sha256(ascii(sorted(map(tuple, self.files))).encode()).hexdigest()


def read_tree(prefix: Path) -> Tree:
    """List the one package under a prefix. Raises InstallError if there is none."""
    patterns = ("lib*/*/*-packages", "Lib/site-packages", "local/lib*/*/*-packages")
    for info in (info for pattern in patterns for info in prefix.glob(f"{pattern}/*.dist-info")):
        if distribution := read_distribution(info):
            return Tree(info, distribution.installed, list(_files_in(prefix, info.parent)))
    raise InstallError(f"no package has been installed in {prefix}")


def _files_in(prefix: Path, site: Path) -> Iterator[File]:
    inside, waiting = os.path.join(site, ""), [str(prefix)]
    while waiting:
        with os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                    continue
                is_inside, status = entry.path.startswith(inside), entry.stat()
                if is_inside or entry.name != ".lock":
                    path = entry.path[len(inside) :] if is_inside else os.path.relpath(entry.path, site)
                    yield File(path, status.st_size, status.st_mtime_ns, stat.S_IMODE(status.st_mode))


def room_for(tree: Tree, site: Path) -> int:
    """Count the bytes that an install of the tree takes there, at least."""
    if tree.is_borrowed and _may_link():
        return sum(file.size for file in tree.files if not file.is_library)
    can_share = _may_link() and tree.site.stat().st_dev == site.stat().st_dev
    return sum(file.size for file in tree.files if not (can_share and file.is_shared))


def place(tree: Tree, interpreter: Interpreter, receipt: Receipt) -> None:
    """Install a tree. Its RECORD comes first and INSTALLER last, so a half is known and can be removed.

    Raises OSError.
    """
    site, info = interpreter.target, tree.info.name
    written = {os.path.join(info, RECEIPT_FILE): json.dumps(receipt_json(receipt)).encode()}
    if origin := _direct_url(tree, receipt):
        written[os.path.join(info, "direct_url.json")] = origin
    written[os.path.join(info, "INSTALLER")] = b"uv"
    notes = {os.path.join(info, name) for name in _INSTALLERS_NOTES}
    files = [file for file in tree.files if file.path not in notes]
    scripts = {file.path: _script(tree.site / file.path, interpreter) for file in files if file.is_script}

    with _archive(tree.bytecode) as bytecode:
        (site / info).mkdir(parents=True, exist_ok=True)
        write_atomically(site / info / "RECORD", _record(tree, {**written, **scripts}, bytecode.namelist()))
        paths = [*(file.path for file in files), *bytecode.namelist()]
        for folder in sorted(set(map(os.path.dirname, paths))):
            os.makedirs(os.path.join(site, folder), exist_ok=True)
        source, target = os.path.join(tree.site, ""), os.path.join(site, "")
        for file in files:
            if file.path in scripts:
                _write(target + file.path, scripts[file.path], file.mode)
            elif tree.is_borrowed and file.is_library and _may_link():
                Path(target + file.path).unlink(missing_ok=True)
                os.symlink(os.path.normpath(source + file.path), target + file.path)
            else:
                _copy(source + file.path, target + file.path, file)
        for member in bytecode.infolist():
            # Python compiles again what is missing.
            with contextlib.suppress(zipfile.BadZipFile):
                _write(target + member.filename, bytecode.read(member))
    for path, data in written.items():
        _write(target + path, data)


def _archive(path: Path | None) -> zipfile.ZipFile:
    """Open the archive of bytecode, or an empty one where that is absent or damaged."""
    if path:
        with contextlib.suppress(OSError, zipfile.BadZipFile):
            return zipfile.ZipFile(path)
    return zipfile.ZipFile(io.BytesIO(), "w")


def _direct_url(tree: Tree, receipt: Receipt) -> bytes | None:
    """Tell where a package came from, if not from an index by name. No secret is kept."""
    if not receipt.origin:
        return None
    if receipt.wheel:
        hashes = {"hash": f"sha256={receipt.source}", "hashes": {"sha256": receipt.source}}
        return json.dumps({"url": receipt.origin, "archive_info": hashes}).encode()
    origin = json.loads(text_if_any(tree.info / "direct_url.json") or '{"archive_info": {}}')
    return json.dumps({**origin, "url": without_secrets(origin.get("url", receipt.origin))}).encode()


def _record(tree: Tree, changed: dict[str, bytes], bytecode: Sequence[str]) -> bytes:
    with open(tree.info / "RECORD", encoding="utf-8", errors="surrogateescape", newline="") as record:
        rows = {row[0]: row[1:] for row in csv.reader(record) if row}
    for name in _INSTALLERS_NOTES[1:]:
        rows.pop(f"{tree.info.name}/{name}", None)
    rows.update({path: ["", ""] for path in bytecode})
    for path, data in changed.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        rows[path.replace(os.sep, "/")] = [f"sha256={digest}", str(len(data))]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([path, *row] for path, row in rows.items())
    return text.getvalue().encode(errors="surrogateescape")


def _script(path: Path, interpreter: Interpreter) -> bytes:
    """Read a script, and point it at the environment's Python."""
    data, python = path.read_bytes(), interpreter.executable
    shebang = f"#!{python}"
    if " " in python or len(shebang) > _LONGEST_SHEBANG:
        shebang = f"#!/bin/sh\n'''exec' {shlex.quote(python)} \"$0\" \"$@\"\n' '''"
    found = _SHEBANG.match(data)
    return os.fsencode(shebang) + data[found.end() :] if found else data


def _create(path: str, mode: int) -> int:
    """Open a new file. One that is there already may be a link into the store, so it is never written."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    mode = 0o777 if mode & stat.S_IXUSR else 0o666
    try:
        return os.open(path, flags, mode)
    except FileExistsError:
        os.unlink(path)
        return os.open(path, flags, mode)


def _write(path: str, data: bytes, mode: int = 0) -> None:
    with open(_create(path, mode), "wb") as file:
        file.write(data)


def _copy(source: str, target: str, file: File) -> None:
    """Copy a file. A large binary is cloned, or else hard-linked, where that can be."""
    with open(source, "rb", buffering=0) as old, open(_create(target, file.mode), "wb", buffering=0) as new:
        if not file.is_shared:
            _copy_content(old, new, file.size)
            return
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.ioctl(new, _FICLONE, old.fileno())
                return
    if _may_link() and _link(source, f"{target}.link"):
        os.replace(f"{target}.link", target)
    else:
        shutil.copyfile(source, target)


def _link(source: str, target: str) -> bool:
    try:
        os.link(source, target)
    except OSError:
        return False
    return True


def _copy_content(old: io.FileIO, new: io.FileIO, size: int) -> None:
    """Let the kernel copy, which clones where the file system can. It refuses between two of them."""
    with contextlib.suppress(AttributeError, OSError):
        if os.copy_file_range(old.fileno(), new.fileno(), size) == size:
            return
    while chunk := memoryview(old.read(_LARGE_BYTES)):
        while chunk:
            chunk = chunk[new.write(chunk) :]


def _may_link() -> bool:
    return os.environ.get("UV_LINK_MODE") not in ("copy", "clone")
