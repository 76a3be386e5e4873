"""What an environment must lose and gain to hold a lock, as values."""

from types import SimpleNamespace

import attrs
import pytest
from packaging.version import Version

from agent_torch.install.changes import Changes, diff
from agent_torch.lock.result import Lock, Package
from agent_torch.model.line import hash_options, requirement_line
from agent_torch.model.wheel import Installed, Receipt, wheel_at
from agent_torch.worker.description import load_worker


def locked(release, source="a", **fields):
    name, version = release.split()
    wheel = wheel_at(f"https://files.test/{name.replace('-', '_')}-{version}-py3-none-any.whl")
    fields = {"line": requirement_line(name, f"=={version}"), "wheel": wheel, **fields}
    return Package(name=name, version=Version(version), source=source, **fields)


def present(release, *requires, source="a", built_for="", **fields):
    name, version = release.split()
    receipt = Receipt(source=source, built_for=built_for) if source else None
    return Installed(name=name, version=Version(version), requires=requires, receipt=receipt, **fields)


def changes(packages, installed):
    lock = Lock(plan=SimpleNamespace(worker=load_worker("a100")), packages=packages)
    return diff(lock, {package.name: package for package in installed})


def test_what_is_there_from_the_same_file_stays_and_so_does_what_is_not_listed():
    installed = [present("torch 2.8.0+cpu"), present("lib 1.0"), present("other 1.0")]
    assert changes([locked("torch 2.8.0+cpu"), locked("lib 1.0")], installed) == Changes([], [])


@pytest.mark.parametrize("source", ["b", ""], ids=["another file", "another installer's"])
def test_a_namesake_of_the_same_version_is_replaced(source):
    lib = locked("lib 1.0")
    assert changes([lib], [present("lib 1.0", source=source)]).install == [lib]


def test_a_library_that_another_installer_brought_stays_unless_the_list_has_its_hash():
    cublas, installed = locked("nvidia-cublas-cu12 12.6"), [present("nvidia-cublas-cu12 12.6", source="")]
    assert changes([cublas], installed).install == []
    hashed = attrs.evolve(cublas, line=requirement_line(cublas.name, options=hash_options(["0" * 64])))
    assert changes([hashed], installed).install == [hashed]


def test_a_folder_is_installed_every_time():
    folder = locked("mine 1.0", source="", wheel=None)
    assert changes([folder], [present("mine 1.0", source="")]).install == [folder]


def test_a_new_torch_takes_along_what_was_made_for_the_old_one():
    installed = [
        present("torch 2.4.0+cu118", "nvidia-cudnn-cu11", "nvidia-nccl-cu11", "sympy"),
        present("torchvision 0.19.0+cu118", "torch==2.4.0"),
        present("kernels 1.0", built_for="the old one"),
        present("boost 1.0", "nvidia-nccl-cu11"),
        *map(present, ["nvidia-cudnn-cu11 9.1", "nvidia-nccl-cu11 2.20", "sympy 1.13"]),
    ]
    found = changes([locked("torch 2.8.0+cpu", source="b")], installed)
    assert found.remove == {"torchvision", "kernels", "nvidia-cudnn-cu11"}


def test_an_images_packages_are_never_removed_and_nothing_may_hide_a_kept_one():
    image = [present("torch 2.4.0", inherited=True), present("torchvision 0.19.0", inherited=True)]
    assert changes([locked("torch 2.8.0+cpu", source="b")], image).remove == set()
    kept = locked("torch 2.4.0", kept=image[0])
    assert changes([kept], [present("torch 2.8.0+cpu")]) == Changes([], [], frozenset(["torch"]))


def test_two_projects_that_write_one_folder_are_never_installed_together():
    triton = locked("triton 3.0.0")
    found = changes([triton], [present("triton 3.0.0"), present("pytorch-triton-rocm 3.0.0")])
    assert (found.install, found.remove) == ([triton], {"pytorch-triton-rocm"})


def test_a_late_build_waits_for_the_others():
    late = locked("kernels 1.0", wheel=None, is_late=True)
    assert changes([late], []) == Changes([], [late])
