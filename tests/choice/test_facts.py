"""Checks that catch a slip when the facts are edited."""

import json

import pytest
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts import DATA
from agent_torch.facts.dependencies import package_requires
from agent_torch.facts.devices import cuda_kernels, toolkit_drivers
from agent_torch.facts.releases import releases
from agent_torch.facts.stack import library_kind
from agent_torch.model.requires import read_dependencies
from agent_torch.model.versions import backend_named
from agent_torch.projects.pairing import known_pairs

FILES = sorted([*DATA.glob("facts/*.json"), *DATA.glob("projects/*.json")])


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_each_file_says_what_it_is_and_where_it_is_from(file):
    known = json.loads(file.read_text())
    assert known["about"]
    assert known.get("sources") or all(row["source"] for row in known[file.stem])


def test_each_build_has_one_row_of_kernels_and_a_driver_row():
    builds = [(version, row.backend, row.platform) for row in cuda_kernels() for version in row.torch]
    assert len(builds) == len(set(builds))
    assert {Version(version) for version, _, _ in builds} <= set(releases())
    assert {backend_named(backend).toolkit for _, backend, _ in builds} <= set(toolkit_drivers("linux"))


def test_each_cuda_library_of_torch_is_known_as_one():
    """Any other would count as a dependency of the CPU build too."""
    needed = (package_requires("torch", version).lines for version in releases())
    names = {dependency.name for lines in needed for dependency in read_dependencies(lines)}
    assert {library_kind(name) for name in names if name.startswith(("nvidia-", "cuda-"))} == {"cuda"}


def test_each_release_has_a_torchvision_and_readable_tritons():
    for version, release in releases().items():
        assert any(version in takes and len(takes) for takes in known_pairs("torchvision").values()) or (
            version < Version("1.1")
        )
        assert all(len(SpecifierSet(needed)) for needed in release.tritons.values())
        assert all(map(backend_named, release.backends))
