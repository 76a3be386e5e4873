"""Interpreters that are not on the PATH, and a mirror from which uv fetches one."""

import hashlib
import io
import json
import os
import platform
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support import tools

THIS_RELEASE = "{}.{}".format(*sys.version_info[:2])
OTHER_RELEASE = "3.10" if THIS_RELEASE == "3.12" else "3.12"
_UPSTREAM = "https://github.com/astral-sh/python-build-standalone/releases/download"


def version_of(python):
    program = "import platform; print(platform.python_version())"
    return subprocess.check_output([python, "-c", program], text=True).strip()


def path_without(release, folder):
    """A PATH with all the programs of ours but for a Python's. Folders that have it are mirrored by links."""
    folders = []
    for number, original in enumerate(map(Path, os.get_exec_path())):
        if not (original / f"python{release}").exists():
            folders.append(original)
            continue
        folders.append(folder / str(number))
        folders[-1].mkdir(parents=True)
        for program in original.iterdir():
            if not program.name.startswith("python"):
                (folders[-1] / program.name).symlink_to(program)
    return os.pathsep.join(map(str, folders))


def install_in(prefix, release=OTHER_RELEASE):
    """Make a folder the prefix of a real interpreter, and return that."""
    python = prefix / "bin" / f"python{release}"
    python.parent.mkdir(parents=True)
    python.symlink_to(tools.find_python(release).resolve())
    return python


class PythonMirror:
    """Serves one Python from the index, with the list of downloads that holds its hash.

    The archive has the interpreter's program, which finds its library where it was built.
    environ: the variables under which uv knows this download alone, and may fetch it.
    """

    def __init__(self, index, folder, release=OTHER_RELEASE):
        self.python = python = tools.find_python(release).resolve()
        self.version = version_of(python)
        self.url = f"{index.origin}/pythons"
        self.path = f"/pythons/20240101/cpython-{self.version}.tar.gz"
        index.files[self.path] = archive = _archive_of(python, release)
        machine = platform.machine()
        download = {
            "name": "cpython",
            "arch": {"family": machine, "variant": None},
            "os": "linux",
            "libc": "gnu",
            **dict(zip(("major", "minor", "patch"), map(int, self.version.split(".")))),
            "prerelease": "",
            "url": _UPSTREAM + self.path[len("/pythons") :],
            "sha256": hashlib.sha256(archive).hexdigest(),
            "variant": None,
        }
        listing = folder / "downloads.json"
        listing.write_text(json.dumps({f"cpython-{self.version}-linux-{machine}-gnu": download}))
        self.environ = {
            "UV_PYTHON_DOWNLOADS_JSON_URL": str(listing),
            "UV_PYTHON_DOWNLOADS": "manual",
            # Should the setting under test be lost, uv still must not turn to its own host.
            "UV_PYTHON_INSTALL_MIRROR": "http://127.0.0.1:1",
        }


def _archive_of(python, release):
    (variables,) = (python.parent.parent / "lib" / f"python{release}").glob("_sysconfigdata_*linux*.py")
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz", compresslevel=1) as archive:
        archive.add(python, f"python/bin/python{release}")
        # uv patches this file.
        archive.add(variables, f"python/lib/python{release}/{variables.name}")
    return data.getvalue()
