import pytest
from packaging.version import Version

from agent_torch.install.needs import Need, can_agree, needs_from
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker

WORKER = Worker(os="linux", arch="x86_64", python="3.11")


def needs(root, extras=(), **packages):
    installed = {
        name: Installed(name=name, version=Version("1"), requires=tuple(requires))
        for name, requires in packages.items()
    }
    return [str(need) for need in needs_from([Need("", root, extras)], installed, WORKER)]


def test_needs_are_followed_through_cycles_and_only_from_the_roots():
    found = needs("a", a=["B (>=1, <2)"], b=["a", "Torch[fast]>=2"], stale=["torch==1.0"])
    assert found == ["a needs b>=1,<2", "b needs a", "b needs torch[fast]>=2"]


def test_markers_and_extras_are_judged_for_the_worker():
    requires = [
        'torch<2; sys_platform == "darwin"',
        'torch>=2; python_version >= "3.9" and extra == "gpu"',
        'torch==1.0; extra == "legacy"',
        "torch; not a marker",
    ]
    assert needs("a", ("gpu",), a=requires) == ["a needs torch>=2"]


@pytest.mark.parametrize(
    ("ranges", "agree"),
    [
        (["", ">=1.8"], True),
        ([">2.1", "<2.2"], True),
        ([">2.1,!=2.1.*", "<2.3"], True),
        (["==2.4.*", ">=2.4.1"], True),
        (["==2.1.0+cu118", ">=1.9.*"], True),
        (["<2", ">=2"], False),
        (["==2.4.0", "==2.4.1"], False),
        (["~=2.1.0", ">=2.2"], False),
    ],
)
def test_demands_agree_when_some_version_meets_them_all(ranges, agree):
    assert can_agree([Need("a", "torch", (), versions) for versions in ranges]) is agree
