"""Fuzzes the reader of GPU kernels, which may raise nothing but ElfError.

python -m tests.fuzz.fatbin -max_total_time=600
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris

from tests.doctor.libraries import sample_kernels

with atheris.instrument_imports(include=["agent_torch.compat.elf", "agent_torch.compat.fatbin"]):
    from agent_torch.compat import elf, fatbin


def read(data):
    for kind in ("cuda", "rocm"):
        with contextlib.suppress(elf.ElfError):
            fatbin.parse_kernels(data, kind)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        sample_kernels(Path(corpus))
        atheris.Setup([*sys.argv, "-timeout=5", corpus], read)
        atheris.Fuzz()
