"""The catalogue of fake releases: tiny stand-ins for real ones, for the loopback index and its PyPI."""

import sys
from typing import NamedTuple
from urllib.parse import quote

from agent_torch.model.versions import backend_named, dotted
from tests.support.wheels import wheel_metadata

THIS_PYTHON = "cp{}{}".format(*sys.version_info[:2])
# What the named workers install.
FLEET_TAG = "cp311-cp311-manylinux_2_28_x86_64"


class Release(NamedTuple):
    vision: str
    on_pypi: str
    on_index: tuple = ()
    rocm: str = ""
    rocm_triton: str = ""


RELEASES = {
    "2.1.0": Release("0.16.0", "cu121", ("cpu", "cu118", "cu121")),
    "2.4.0": Release("0.19.0", "cu121", ("cpu", "cu118", "cu121", "cu124")),
    "2.6.0": Release("0.21.0", "cu124", ("cpu", "cu118", "cu124", "cu126"), "rocm6.2.4", "3.2.0"),
    "2.7.1": Release("0.22.1", "cu126", ("cpu", "cu118", "cu126", "cu128"), "rocm6.3", "3.3.1"),
    "2.8.0": Release("0.23.0", "cu128", ("cpu", "cu126", "cu128")),
    "2.9.1": Release("0.24.1", "cu128", ("cpu", "cu126", "cu128", "cu130"), "rocm6.4", "3.5.1"),
    "2.16.0": Release("0.31.0", "cu132"),
}
CUBLAS = {
    "cu118": ("nvidia_cublas_cu11", "11.11.3.6"),
    "cu121": ("nvidia_cublas_cu12", "12.1.3.1"),
    "cu124": ("nvidia_cublas_cu12", "12.4.2.65"),
    "cu126": ("nvidia_cublas_cu12", "12.6.4.1"),
    "cu128": ("nvidia_cublas_cu12", "12.8.4.1"),
}


def add_torch(index, folder, version, requires=(), tag="py3-none-any", backend=None, files=None):
    """One build of torch, with its torchvision if the release is in the catalogue."""
    release, plus, suffix = version.partition("+")
    files = {**_version_file(version, backend or suffix or folder.rpartition("/")[2]), **(files or {})}
    if release in RELEASES:
        vision = f"torchvision-{RELEASES[release].vision}{plus}{suffix}"
        index.add(f"{folder}/{vision}-{tag}.whl", [f"torch=={release}"])
    return index.add(f"{folder}/torch-{version}-{tag}.whl", requires, files)


def add_package(index, name, *requires):
    index.add(f"/simple/{name}-1.0-py3-none-any.whl", requires)


def publish_releases(index, python=THIS_PYTHON, platform="linux_x86_64", abi=None):
    """Four releases with their CUDA libraries, ``trainer``, which needs torch, and ``plain``."""
    for version in ("2.1.0", "2.4.0", "2.6.0", "2.8.0"):
        release = RELEASES[version]
        builds = [(f"/whl/{backend}", f"{version}+{backend}", backend) for backend in release.on_index]
        for folder, build, backend in [*builds, ("/simple", version, release.on_pypi)]:
            runtime = [] if backend == "cpu" else ["{}=={}".format(*CUBLAS[backend]), "triton==3.0.0"]
            requires = ["filelock", 'opt-einsum; extra == "opt-einsum"', *runtime]
            files = {**torch_files(version, backend), **_with_extra(f"torch-{build}", requires, "opt-einsum")}
            add_torch(index, folder, build, requires, f"{python}-{abi or python}-{platform}", backend, files)
    for name, version in [*CUBLAS.values(), ("triton", "3.0.0"), ("filelock", "3.0"), ("opt_einsum", "3.3")]:
        index.add(f"/simple/{name}-{version}-py3-none-any.whl")
    # Within the caps that old releases get.
    index.add("/simple/numpy-1.26.4-py3-none-any.whl")
    index.add("/simple/setuptools-69.5.1-py3-none-any.whl")
    add_package(index, "trainer", "torch>=2.0")
    add_package(index, "plain")


def publish_bare_releases(index):
    """A few builds that need nothing. PyPI's are for newer drivers, and its last release is on no index."""
    for version in ("2.4.0+cpu", "2.4.0+cu118", "2.8.0+cpu", "2.8.0+cu126"):
        add_torch(index, f"/whl/{version.partition('+')[2]}", version)
    for version in ("2.4.0", "2.8.0", "2.16.0"):
        add_torch(index, "/simple", version, backend=RELEASES[version].on_pypi)
    add_package(index, "plain")
    for version in ("1.26.4", "2.2.0"):
        index.add(f"/simple/numpy-{version}-py3-none-any.whl")


def publish_fleet_releases(index, tag=FLEET_TAG):
    """Three releases for a mixed fleet, ROCm included, and nothing on PyPI."""
    for version in ("2.6.0", "2.7.1", "2.9.1"):
        release = RELEASES[version]
        index.add(f"/whl/pytorch_triton_rocm-{release.rocm_triton}-{tag}.whl")
        for backend in (*release.on_index, release.rocm):
            requires = ["filelock", 'colorama; os_name == "nt"', 'optree; extra == "optree"']
            requires += [f"pytorch-triton-rocm=={release.rocm_triton}"] * (backend == release.rocm)
            add_torch(index, f"/whl/{backend}", f"{version}+{backend}", requires, tag)


def publish_xla(index):
    """What PyPI has for torch 2.8 on a TPU."""
    requires = ["absl-py", 'libtpu==0.0.17; extra == "tpu"']
    for name in ("torch_xla-2.8.0", "torch_xla-2.8.1"):
        index.add(f"/simple/{name}-py3-none-any.whl", requires, _with_extra(name, requires, "tpu"))
    index.add("/simple/libtpu-0.0.17-py3-none-any.whl", files={"libtpu/libtpu.so": ""})
    index.add("/simple/absl_py-2.0-py3-none-any.whl")


def _with_extra(name, requires, extra):
    return {f"{name}.dist-info/METADATA": f"{wheel_metadata(name, requires)}Provides-Extra: {extra}\n"}


def serve_stock_pages(index):
    """The agent's own resolver looks for a page at the top of each back end's folder."""

    def answer(handler):
        folder = handler.path.replace("torch_stable.html", "")
        names = [path[len(folder) :] for path in index.files if path.startswith(folder)]
        if folder.count("/") != 3 or not folder.startswith("/whl/") or not folder.endswith("/") or not names:
            return False
        links = (f'<a href="{quote(name)}">{quote(name)}</a><br>' for name in names if name.endswith(".whl"))
        return "torch" not in folder and handler.reply(200, "\n".join(links).encode())

    index.intercept = answer


def torch_files(version, backend):
    """As in real builds, ``torch.__version__`` tells the back end even where the wheel's name does not."""
    return {
        "torch/__init__.py": "from torch.version import __version__\n",
        "torch/version.py": f"__version__ = '{version}+{backend}'\n",
    }


def _version_file(version, backend):
    named = backend_named(backend)
    cuda = dotted(named.toolkit) if named.kind == "cuda" else None
    return {"torch/version.py": f"__version__ = {version!r}\ncuda = {cuda!r}\n"}


def torch_downloads(index):
    """The folders and versions of the torch wheels that were fetched, such as ``/whl/cpu 2.4.0+cpu``."""
    parts = (path.rpartition("/") for path in index.downloads)
    return [f"{folder} {name.split('-')[1]}" for folder, _, name in parts if name.startswith("torch-")]
