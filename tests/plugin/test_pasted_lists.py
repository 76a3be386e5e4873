"""A task's list as people paste it, or none at all, in a real daemon."""

import sysconfig
import zipfile
from io import BytesIO

import pytest

from tests.plugin.conftest import said

pytestmark = pytest.mark.slow


def test_noise_is_left_out_and_any_other_stray_line_is_named(cluster):
    daemon = cluster.daemon()
    pasted = daemon.run("$ pip freeze\nWARNING: Ignoring invalid distribution -orch\ntorch==2.4.0\nplain\n")
    assert (pasted.installed["torch"], pasted.installed["plain"]) == ("2.4.0+cpu", "1.0")
    assert "plain" in daemon.run("[notice] A new release of pip is available\nplain\n").installed
    refused = daemon.run("torch==2.4.0\npip install plain\n", expect="failed")
    assert "cannot read `pip install plain`" in refused.log


@pytest.mark.parametrize("requirements", ["", "plain"])
def test_an_inherited_torch_is_judged_although_no_list_names_it(cluster, index, tmp_path, requirements):
    wheel = next(data for path, data in index.files.items() if path.startswith("/whl/cu124/torch-2.6.0+"))
    image = str(tmp_path / "image")
    zipfile.ZipFile(BytesIO(wheel)).extractall(
        sysconfig.get_path("purelib", "posix_user", {"userbase": image})
    )
    config = "agent.package_manager.system_site_packages: true"
    daemon = cluster.daemon(worker="rtx5090", config=config, environ={"PYTHONUSERBASE": image})
    assert "installed torch 2.6.0+cu124 does not fit this worker" in said(daemon.run(requirements))


def test_a_pin_that_only_conda_has_moves_to_the_nearest_release(cluster, index):
    index.add("/simple/foo-1.2.2-py3-none-any.whl")
    index.add("/simple/foo-1.3.0-py3-none-any.whl")
    task = cluster.daemon(worker="cpu").run({"pip": "foo == 1.2.3", "conda": "foo==1.2.3\nabsent==1.0"})
    assert task.installed["foo"] == "1.2.2"
    assert task.runtime["agent_torch_findings"] == "version-moved"
