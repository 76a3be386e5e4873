"""Making torch_xla's extension load in a Python that is linked statically.

The extension asks the loader for ``libpython3.X.so.1.0``. conda's Python has one where the loader does not
look, and Debian's has none without another package. A ``.pth`` file loads it at start-up.
"""

from __future__ import annotations

import os
import struct
from pathlib import Path

from agent_torch.environment.interpreter import Interpreter
from agent_torch.environment.programs import run
from agent_torch.model.errors import InstallError
from agent_torch.model.files import write_atomically

START_UP_FILE = "agent_torch_libpython.pth"
_STAND_IN_FOLDER = "agent_torch_libpython"
_TIME_LIMIT = 60.0
# Succeeds if the library is loaded already or is one of the system's. One that only the interpreter's own
# search path finds, as conda's does, is of no use to the extension: its RUNPATH switches that path off.
_PROBE = """
import ctypes, sys
def mapped():
    with open("/proc/self/maps") as maps:
        return [line.split(None, 5)[-1].strip() for line in maps if sys.argv[1] in line]
if not mapped():
    ctypes.CDLL(sys.argv[1])
    sys.exit(not mapped()[0].startswith(("/usr/lib/", "/usr/lib64/", "/lib/", "/lib64/")))
"""


def provide_libpython(interpreter: Interpreter) -> str | None:
    """Have the library loaded at start-up. Returns what was done, or None if it is found already."""
    name = soname(interpreter)
    if interpreter.platform != "linux" or _is_found(interpreter, name):
        return None
    site_packages = Path(interpreter.site_packages)
    folders = filter(None, [interpreter.libdir, os.path.join(interpreter.base_prefix, "lib")])
    library = next((Path(folder, name) for folder in folders if Path(folder, name).is_file()), None)
    try:
        if library:
            location = ascii(str(library))
        else:
            library = site_packages / _STAND_IN_FOLDER / name
            library.parent.mkdir(exist_ok=True)
            write_atomically(library, empty_library(name, Path(interpreter.executable)))
            # The agent copies environments to and from its cache.
            location = f"os.path.join(sys.prefix, {os.path.relpath(library, interpreter.prefix)!a})"
        line = f"import ctypes, os, sys; os.path.exists({location}) and ctypes.CDLL({location})\n"
        write_atomically(site_packages / START_UP_FILE, line.encode())
    except OSError as error:
        raise InstallError(
            f"torch_xla needs {name}, and {site_packages} cannot be changed to load it: {error.strerror}",
            "put the folder of that library on LD_LIBRARY_PATH",
        ) from None
    return f"torch_xla needs {name}: {START_UP_FILE} now loads {library}"


def soname(interpreter: Interpreter) -> str:
    major, minor = interpreter.version.split(".")[:2]
    flags = "m" if (int(major), int(minor)) < (3, 8) else "t" * interpreter.free_threaded
    return f"libpython{major}.{minor}{flags}.so.1.0"


def _is_found(interpreter: Interpreter, name: str) -> bool:
    return run([interpreter.executable, "-I", "-c", _PROBE, name], None, _TIME_LIMIT).status == 0


def empty_library(name: str, executable: Path) -> bytes:
    """Make a 64-bit ELF shared object that has only a soname, for the machine of ``executable``.

    That is enough: a static Python exports every symbol that the real library would.
    """
    with executable.open("rb") as file:
        machine = file.read(20)[18:]
    header_size, segment_size, symbol_size = 64, 56, 24
    hash_table = struct.pack("<4I", 1, 1, 0, 0)
    strings = b"\0" + name.encode() + b"\0"

    dynamic_at = header_size + 3 * segment_size
    dynamic_size = 7 * 16
    hash_at = dynamic_at + dynamic_size
    symbols_at = hash_at + len(hash_table)
    strings_at = symbols_at + symbol_size
    size = strings_at + len(strings)

    entries = [
        (14, 1),  # DT_SONAME
        (4, hash_at),  # DT_HASH
        (6, symbols_at),  # DT_SYMTAB
        (11, symbol_size),  # DT_SYMENT
        (5, strings_at),  # DT_STRTAB
        (10, len(strings)),  # DT_STRSZ
        (0, 0),  # DT_NULL
    ]
    segments = [
        (1, 0, size, 0x10000),  # PT_LOAD
        (2, dynamic_at, dynamic_size, 8),  # PT_DYNAMIC
        (0x6474E551, 0, 0, 16),  # PT_GNU_STACK: without it, the loader asks for an executable stack
    ]
    shared_object, read_write = 3, 6
    return b"".join(
        [
            struct.pack("<16sH2sI", b"\x7fELF\x02\x01\x01", shared_object, machine, 1),
            struct.pack("<3QI6H", 0, header_size, 0, 0, header_size, segment_size, len(segments), 0, 0, 0),
            *(
                struct.pack("<2I6Q", p_type, read_write, start, start, start, length, length, alignment)
                for p_type, start, length, alignment in segments
            ),
            *(struct.pack("<2Q", *entry) for entry in entries),
            hash_table,
            bytes(symbol_size),
            strings,
        ]
    )
