"""Tiny builds of torch that say what real ones say of themselves, and ROCm's SDK for those that need it."""

import random

from agent_torch.model.versions import backend_named, dotted
from tests.support.sources import sdist

TAG = "cp311-cp311-manylinux_2_28_x86_64"
SDK_TARGETS = ("gfx90a", "gfx942", "gfx1100", "gfx1999")
# It needs nothing to build, so no index has to serve setuptools.
_BUILD_BACKEND = """\
import os, zipfile
def build_wheel(folder, *args, **options):
    name, info = "rocm-{version}-py3-none-any.whl", "rocm-{version}.dist-info"
    with zipfile.ZipFile(os.path.join(folder, name), "w") as wheel:
        wheel.writestr("rocm_sdk/__init__.py", "")
        wheel.write("PKG-INFO", info + "/METADATA")
        wheel.writestr(info + "/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        paths = [*wheel.namelist(), info + "/RECORD"]
        wheel.writestr(paths[-1], "".join(path + ",,\\n" for path in paths))
    return name
"""


def self_description(version, backend, targets, padding=100_000):
    """The files that tell a build's back end and kernels. The list follows other bytes, as in torch 2.8."""
    named = backend_named(backend)
    cuda, hip = (dotted(named.toolkit) if named.kind == kind else None for kind in ("cuda", "rocm"))
    noise = random.Random(0).getrandbits(8 * padding).to_bytes(padding, "big")
    return {
        "torch/version.py": f"__version__ = {version!r}\ncuda = {cuda!r}\nhip = {hip!r}\n",
        "torch/lib/libtorch_python.so": noise + targets.encode() + b"\0" + noise,
    }


def add_build(index, version, targets, requires=(), tag=TAG):
    backend = version.partition("+")[2]
    return index.add(
        f"/whl/{backend}/torch-{version}-{tag}.whl", requires, self_description(version, backend, targets)
    )


def publish_extension(index, page, path, files=None):
    """Publish a compiled package's wheel, and its publisher's page with the one link to it."""
    url = index.add(path, files=files)
    index.files[page] = f'<html><body><a href="{url}">{path.rpartition("/")[2]}</a></body></html>'.encode()
    return url


def add_sdk(index, version="7.14.0", targets=SDK_TARGETS):
    """As PyTorch has it: ``rocm`` is an sdist, and no root page lists any of it."""
    folder = f"/whl/rocm{version.rpartition('.')[0]}"
    parts = {"core": "", "libraries": "libraries", **{f"device-{target}": "device-all" for target in targets}}
    lines = ["Metadata-Version: 2.1", "Name: rocm", f"Version: {version}"]
    lines += ["Provides-Extra: libraries", "Provides-Extra: device-all"]
    for part, extra in parts.items():
        lines.append(f"Requires-Dist: rocm-sdk-{part}=={version}" + f'; extra == "{extra}"' * bool(extra))
        index.add(f"{folder}/rocm_sdk_{part.replace('-', '_')}-{version}-py3-none-linux_x86_64.whl")
    files = {
        "PKG-INFO": "\n".join([*lines, ""]),
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": _BUILD_BACKEND.format(version=version),
    }
    index.files[f"{folder}/rocm-{version}.tar.gz"] = sdist(f"rocm-{version}", files)
    page = type(index).page
    index.page = lambda path: (
        None if path.count("/") == 3 and path.startswith("/whl/rocm") else page(index, path)
    )
