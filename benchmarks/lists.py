"""The real lists that the benchmarks of whole installs take, and their wheels."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tests.support import tools


class RealList(NamedTuple):
    """``lines`` are pinned as the ClearML SDK records them: only what the script imports."""

    lines: tuple
    imports: str
    worker: str
    backend: str

    def publish(self, index):
        """Put all its wheels on the loopback index. pip downloads them, once."""

        def download(folder):
            command = [sys.executable, "-m", "pip", "download", "--no-cache-dir", "--dest", folder]
            subprocess.run([*command, *self.lines], env=tools.REGISTRY_ENVIRON, check=True)

        index.publish(tools.built_once(("list", sys.version_info[:2], *self.lines), download), self.backend)


LISTS = {
    # pip must know a source of this torch, such as PyTorch's index in PIP_EXTRA_INDEX_URL.
    "experiment": RealList(
        lines=(
            "torch==2.13.0+cpu",
            "matplotlib==3.11.2",
            "pandas==3.1.2",
            "scikit-learn==1.9.1",
            "tensorboard==2.22.0",
            "transformers==5.27.1",
        ),
        imports="import torch, pandas, sklearn.linear_model, matplotlib.pyplot, transformers, tensorboard",
        worker="cpu",
        backend="cpu",
    ),
    "cuda": RealList(("torch==2.9.1", "torchvision==0.24.1"), "import torch", "a100", "cu128"),
}


def settle(home):
    """Give each contender the same start: nothing left to write, and its caches' files in memory."""
    os.sync()
    for folder, _, names in os.walk(home):
        for path in (os.path.join(folder, name) for name in names):
            if not os.path.islink(path):
                with open(path, "rb", buffering=0) as file:
                    while file.read(1 << 20):
                        pass


def await_bytecode():
    """Wait for the compilers that an install leaves in the background, and return the seconds."""
    began = time.monotonic()
    while any(b"compile_trees.py" in _command_of(process) for process in Path("/proc").glob("[0-9]*")):
        time.sleep(0.1)
    return time.monotonic() - began


def _command_of(process):
    try:
        return (process / "cmdline").read_bytes()
    except OSError:
        return b""
