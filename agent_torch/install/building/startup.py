"""Getting a folder onto the path of the builds that an installer runs.

PYTHONPATH does not get there: the agent drops it, and pip replaces it. A ``.pth`` file in the environment
does. It heeds a variable that only our own children have, so one that a killed install leaves does nothing.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Iterator

from agent_torch.environment.interpreter import Interpreter
from agent_torch.install.building import build_hooks

_VARIABLE = "_AGENT_TORCH_BUILD_PATH"
_FILE = "agent-torch-build.pth"
_LINE = (
    f"import os, site, sys; folder = os.environ.get({_VARIABLE!r}); "
    "folder and folder not in sys.path and (sys.path.insert(0, folder), site.addsitedir(folder))\n"
)


@contextlib.contextmanager
def first_on_path(folder: Path, interpreter: Interpreter) -> Iterator[None]:
    """Make a folder the first site of each such interpreter that starts meanwhile. Raises OSError."""
    path = interpreter.target / _FILE
    # Where we may not write, an installer has nothing to build for.
    if not os.access(path.parent, os.W_OK):
        yield
        return
    os.environ[_VARIABLE] = str(folder)
    try:
        path.write_text(_LINE, encoding="ascii")
        yield
    finally:
        del os.environ[_VARIABLE]
        path.unlink(missing_ok=True)


def hook_files(hook: str, *arguments: object) -> dict[str, str]:
    """The files that make a site call a function of ``build_hooks`` at start-up."""
    module = f"_agent_torch_{hook}"
    return {
        f"{module}.py": Path(build_hooks.__file__).read_text(encoding="utf-8"),
        f"{module}.pth": f"import {module}; {module}.{hook}(*{arguments!a})\n",
    }


def hook_folder(scratch: Path, hook: str, *arguments: object) -> Path:
    """Write those files to a new folder."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for name, text in hook_files(hook, *arguments).items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder
