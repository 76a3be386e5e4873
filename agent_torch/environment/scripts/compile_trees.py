"""Compiles unpacked wheels, in the background and in the Python that will import them.

Its arguments are pairs of a site-packages folder and the archive to make of its bytecode.
"""

import importlib.util
import marshal
import os
import sys
import warnings
import zipfile

# PEP 552: bytecode that goes by its source's hash stays valid in a copy, and gives way to an edit.
_CHECKED_HASH = (0b11).to_bytes(4, "little")
_NEVER_IMPORTED = ("test", "tests", "__pycache__")


def bytecode_of(path: str) -> "bytes | None":
    with open(path, "rb") as file:
        source = file.read()
    try:
        code = compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return None
    return (
        importlib.util.MAGIC_NUMBER + _CHECKED_HASH + importlib.util.source_hash(source) + marshal.dumps(code)
    )


def compile_tree(site: str, archive: zipfile.ZipFile) -> None:
    for folder, folders, names in os.walk(site):
        folders[:] = [name for name in folders if name not in _NEVER_IMPORTED]
        for path in (os.path.join(folder, name) for name in names if name.endswith(".py")):
            bytecode = bytecode_of(path)
            if bytecode:
                name = importlib.util.cache_from_source(os.path.relpath(path, site))
                archive.writestr(name.replace(os.sep, "/"), bytecode)


def make_archive(site: str, target: str) -> None:
    """Make it, unless it is there or another process is at it."""
    with open(target + ".part", "a+b") as part:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(part, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.exists(target):
            return
        with zipfile.ZipFile(part.name, "w") as archive:
            compile_tree(site, archive)
        if sys.platform == "win32":
            part.close()
        os.replace(part.name, target)


def main(arguments: "list[str]") -> None:
    if sys.platform != "win32":
        # The task must not find a child that it has not started, nor lose processor time to it.
        if os.fork():
            return
        # In a session of its own, Linux would give it a fair share however nice it is.
        os.setpgid(0, 0)
        os.nice(19)
    warnings.simplefilter("ignore")
    for site, target in zip(arguments[::2], arguments[1::2]):
        try:
            make_archive(site, target)
        except OSError:
            # The next install that lacks the archive starts this again.
            continue


if __name__ == "__main__":
    main(sys.argv[1:])
