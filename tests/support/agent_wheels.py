"""Tiny stand-ins for real releases, on the loopback index and its PyPI, for tasks to install."""

import sys
from urllib.parse import quote

from tests.support.wheels import wheel_metadata

THIS_PYTHON = "cp{}{}".format(*sys.version_info[:2])

# torch, torchvision, the back end of PyPI's build, and those of the index.
RELEASES = (
    ("2.1.0", "0.16.0", "cu121", ("cpu", "cu118", "cu121")),
    ("2.4.0", "0.19.0", "cu121", ("cpu", "cu118", "cu121", "cu124")),
    ("2.6.0", "0.21.0", "cu124", ("cpu", "cu118", "cu124", "cu126")),
    ("2.8.0", "0.23.0", "cu128", ("cpu", "cu126", "cu128")),
)
CUBLAS = {
    "cu118": ("nvidia_cublas_cu11", "11.11.3.6"),
    "cu121": ("nvidia_cublas_cu12", "12.1.3.1"),
    "cu124": ("nvidia_cublas_cu12", "12.4.2.65"),
    "cu126": ("nvidia_cublas_cu12", "12.6.4.1"),
    "cu128": ("nvidia_cublas_cu12", "12.8.4.1"),
}


def publish_releases(index, python=THIS_PYTHON, platform="linux_x86_64"):
    """The releases above, and on PyPI ``trainer``, which needs torch, and ``plain``, which does not."""
    tag = f"{python}-{python}-{platform}"
    for torch, vision, default, backends in RELEASES:
        builds = [(f"/whl/{backend}", f"+{backend}", backend) for backend in backends]
        for folder, suffix, backend in [*builds, ("/simple", "", default)]:
            runtime = [] if backend == "cpu" else ["{}=={}".format(*CUBLAS[backend]), "triton==3.0.0"]
            requires = ["filelock", 'opt-einsum; extra == "opt-einsum"', *runtime]
            name = f"torch-{torch}{suffix}"
            files = {**torch_files(torch, backend), **_with_extra(name, requires, "opt-einsum")}
            index.add(f"{folder}/{name}-{tag}.whl", requires, files)
            index.add(f"{folder}/torchvision-{vision}{suffix}-{tag}.whl", [f"torch=={torch}"])
    for name, version in [*CUBLAS.values(), ("triton", "3.0.0"), ("filelock", "3.0"), ("opt_einsum", "3.3")]:
        index.add(f"/simple/{name}-{version}-py3-none-any.whl")
    # Within the caps that old releases get.
    index.add("/simple/numpy-1.26.4-py3-none-any.whl")
    index.add("/simple/setuptools-69.5.1-py3-none-any.whl")
    index.add("/simple/trainer-1.0-py3-none-any.whl", ["torch>=2.0"])
    index.add("/simple/plain-1.0-py3-none-any.whl")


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


def torch_downloads(index):
    """The folders and versions of the torch wheels that were fetched, such as ``/whl/cpu 2.4.0+cpu``."""
    parts = (path.rpartition("/") for path in index.downloads)
    return [f"{folder} {name.split('-')[1]}" for folder, _, name in parts if name.startswith("torch-")]
