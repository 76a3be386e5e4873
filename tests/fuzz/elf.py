"""Fuzzes the ELF reader, which may raise nothing but ElfError.

python -m tests.fuzz.elf -max_total_time=600
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris

from tests.doctor.libraries import sample_libraries

with atheris.instrument_imports(include=["agent_torch.compat.elf"]):
    from agent_torch.compat import elf


def read(data):
    for parse in (elf.parse_linkage, elf.parse_symbols):
        with contextlib.suppress(elf.ElfError):
            parse(data)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        sample_libraries(Path(corpus))
        atheris.Setup([*sys.argv, "-timeout=5", corpus], read)
        atheris.Fuzz()
