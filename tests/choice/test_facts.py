"""Checks that catch a slip when the facts are edited."""

from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.choice import facts as module
from agent_torch.choice.facts import facts, releases
from agent_torch.choice.pairing import known_pairs
from agent_torch.model.backend import backend_named

SUBJECTS = sorted(file.stem for file in (Path(module.__file__).parent.parent / "data/facts").glob("*.json"))


@pytest.mark.parametrize("subject", SUBJECTS)
def test_each_file_says_what_it_is_and_where_it_is_from(subject):
    known = facts(subject)
    assert known["about"]
    assert known.get("sources") or all(row["source"] for row in known[subject])


def test_each_build_has_one_row_of_kernels_and_a_driver_row():
    rows = facts("kernels")["builds"]
    builds = [(version, row["backend"], row["platform"]) for row in rows for version in row["torch"]]
    assert len(builds) == len(set(builds))
    assert {Version(version) for version, _, _ in builds} <= set(releases())
    toolkits = {"{}.{}".format(*backend_named(backend).toolkit) for _, backend, _ in builds}
    assert toolkits <= set(facts("drivers")["toolkits"])


def test_each_release_has_a_torchvision_and_readable_tritons():
    for version, release in releases().items():
        assert any(version in takes and len(takes) for takes in known_pairs("torchvision").values()) or (
            version < Version("1.1")
        )
        assert all(len(SpecifierSet(needed)) for needed in release.tritons.values())
        assert all(map(backend_named, release.backends))
