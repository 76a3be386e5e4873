"""The one reader of Requires-Dist."""

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from agent_torch.facts import read_facts
from agent_torch.model.requires import Dependency, installed_dependencies, read_dependencies
from agent_torch.model.versions import overlap, parse_versions
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker

WORKER = Worker(os="linux", arch="x86_64", python="3.11")


def dependencies(root, extras=(), **packages):
    installed = {
        name: Installed(name=name, version=Version("1"), requires=tuple(requires))
        for name, requires in packages.items()
    }
    return [
        str(dependency)
        for dependency in installed_dependencies([Dependency(root, extras=extras)], installed, WORKER)[1:]
    ]


def test_needs_are_followed_through_cycles_and_only_from_the_roots():
    found = dependencies("a", a=["B (>=1, <2)"], b=["a", "Torch[fast]>=2"], stale=["torch==1.0"])
    assert found == ["a needs b>=1,<2", "b needs a", "b needs torch[fast]>=2"]


def test_markers_and_extras_are_judged_for_the_worker():
    requires = [
        'torch<2; sys_platform == "darwin"',
        'torch>=2; python_version >= "3.9" and extra == "gpu"',
        'torch==1.0; extra == "legacy"',
        "torch; not a marker",
    ]
    assert dependencies("a", ("gpu",), a=requires) == ["a needs torch>=2"]


def test_every_line_of_the_facts_is_read_as_packaging_reads_it():
    lines = {line for row in read_facts("runtime_packages")["packages"].values() for line in row["needs"]}
    lines |= {'libtpu-nightly @ https://a.test/l.whl ; extra == "tpuvm"', "a[b_c, D] (==1.0+cu118)"}
    for line in lines:
        (dependency,), expected = read_dependencies([line]), Requirement(line)
        assert (dependency.name, dependency.versions, dependency.url) == (
            expected.name,
            expected.specifier,
            expected.url,
        )
        assert set(dependency.extras) == set(map(canonicalize_name, expected.extras))
        assert bool(dependency.marker) == bool(expected.marker)


@pytest.mark.parametrize(
    "line", ["", "--index-url x", "a --index-url https://evil.test", "a[b\n-r c]==1 -e ."]
)
def test_metadata_that_is_no_requirement_is_left_out(line):
    assert read_dependencies([line]) == []


@pytest.mark.parametrize(
    ("ranges", "agree"),
    [
        (["", ">=1.8"], True),
        ([">2.1", "<2.2"], True),
        ([">2.1,!=2.1.*", "<2.3"], True),
        (["==2.4.*", ">=2.4.1"], True),
        (["==2.1.0+cu118", ">=1.9.*"], True),
        (["==2.3.0rc1", ">2.2"], True),
        (["<2", ">=2"], False),
        (["==2.4.0", "==2.4.1"], False),
        (["~=2.1.0", ">=2.2"], False),
    ],
)
def test_ranges_overlap_when_some_version_meets_them_all(ranges, agree):
    assert overlap(*(parse_versions(text).specifier for text in ranges)) is agree
