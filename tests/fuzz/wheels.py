"""Fuzzes the readers of a wheel's contents, which may raise nothing but FetchError, and of an sdist's.

python -m tests.fuzz.wheels -max_total_time=600
"""

import contextlib
import io
import sys
import tempfile
import zipfile
from pathlib import Path

import atheris

with atheris.instrument_imports():
    from agent_torch.index.wheel_reader import read_ranges
    from agent_torch.model.contents import contents_from, kernels_in
    from agent_torch.model.requires import sdist_metadata
    from agent_torch.model.versions import backend_named
    from agent_torch.net.outcomes import FetchError

from tests.support.builds import add_sdk, self_description
from tests.support.index import Index


def read(data):
    def open_range(span):
        first, last = span.split("-")
        start = int(first) if first else max(0, len(data) - int(last))
        return start, len(data), (chunk for chunk in [data[start:]])

    with contextlib.suppress(FetchError):
        contents = read_ranges(open_range)
        assert contents_from(contents.to_json()) == contents
    for backend in ("cu132", "rocm7.2"):
        kernels_in([data], backend_named(backend))
    sdist_metadata(io.BytesIO(data))


def write_samples(folder):
    samples = [
        ("cu132", "sm_80 sm_90a compute_90", zipfile.ZIP_DEFLATED),
        ("rocm7.2", "gfx90a gfx942", zipfile.ZIP_STORED),
    ]
    for backend, targets, method in samples:
        with zipfile.ZipFile(folder / backend, "w", method) as wheel:
            wheel.writestr("torch-1.dist-info/METADATA", "Metadata-Version: 2.1\nRequires-Dist: a\n")
            for name, content in self_description("2.40.0", backend, targets, padding=8).items():
                wheel.writestr(name, content)
    with Index() as index:
        add_sdk(index)
        (folder / "sdist").write_bytes(index.files["/whl/rocm7.14/rocm-7.14.0.tar.gz"])


if __name__ == "__main__":
    atheris.instrument_all()
    with tempfile.TemporaryDirectory() as corpus:
        write_samples(Path(corpus))
        atheris.Setup([*sys.argv, "-timeout=5", corpus], read)
        atheris.Fuzz()
