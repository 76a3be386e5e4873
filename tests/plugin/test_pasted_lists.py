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
