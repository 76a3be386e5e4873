"""Runs at the start of each Python that an installer starts for a build, and so imports nothing of ours."""

from __future__ import annotations

import os
import re
import sys


def watch(notes: str, hides: bool) -> None:
    """Note a build that imports torch. Stop it if it cannot do without, or would get one that is leaving."""

    class Finder:
        def find_spec(self, name: str, path: object = None, target: object = None) -> None:
            if name != "torch":
                return
            _note(notes)
            if hides or re.search(rb"^(import|from) torch\b", _read("setup.py"), re.MULTILINE):
                raise ModuleNotFoundError("No module named 'torch' until agent-torch provides it", name=name)

    sys.meta_path.insert(0, Finder())


def refuse(notes: str) -> None:
    """Note and stop an isolated build that has asked for torch."""
    if os.path.isdir(notes) and _is_source_tree():
        _note(notes)
        _stop("this build asks for torch, so agent-torch will run it after torch")


def capture(target: str, installers_folder: str, subdirectory: str) -> None:
    """Copy the source that the installer has fetched, before any of its code runs."""
    if not _is_source_tree() or os.path.samefile(os.curdir, installers_folder):
        return
    import shutil

    if not os.path.exists(target):
        depth = len([part for part in subdirectory.split("/") if part not in ("", ".")])
        shutil.copytree(os.path.join(os.curdir, *[os.pardir] * depth), target + ".part", symlinks=True)
        os.rename(target + ".part", target)
    _stop("agent-torch has the source")


def _is_source_tree() -> bool:
    return os.path.isfile("setup.py") or os.path.isfile("pyproject.toml")


def _note(notes: str) -> None:
    """An sdist tells its name and version. A checkout leaves an empty note."""
    with open(os.path.join(notes, str(os.getpid())), "wb") as note:
        note.write(_read("PKG-INFO"))


def _read(path: str) -> bytes:
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read()


def _stop(reason: str) -> None:
    print(reason, file=sys.stderr, flush=True)
    # Python would report an exception in a start-up file, and go on.
    os._exit(1)
