"""A package that a task takes from its own index or repository comes from there, for its clones too."""

import pytest

from agent_torch.environment.uv import default_index
from tests.plugin.conftest import demand_login, pins, said, with_login
from tests.support import tools
from tests.support.sources import Project

pytestmark = pytest.mark.slow

PRINT = "import acme; print('acme is', acme.ORIGIN)"
SETUP = "from setuptools import setup\nsetup(name='classic', version='1.0', py_modules=['classic'])"


def publish_acme(index, folder, origin, version="1.0"):
    index.add(f"{folder}/acme-{version}-py3-none-any.whl", files={"acme/__init__.py": f"ORIGIN = {origin!r}"})


def test_a_lists_index_supplies_its_package_to_the_task_and_its_clone_and_to_no_other(cluster, index):
    publish_acme(index, "/simple", "public")
    publish_acme(index, "/private", "private")
    demand_login(index, "/private")
    daemon = cluster.daemon(worker="cpu")
    assert "acme is public" in daemon.run("acme==1.0\nplain", PRINT).log

    url = f"{index.origin}/private"
    repository = {"requirements.txt": f"-i {with_login(url)}\nacme==1.0\n"}
    own = daemon.run(program=PRINT, repository=repository)
    assert "acme is private" in own.log
    assert pins(own) == [f"--index-url {url}", "acme==1.0"]

    assert "acme is public" in daemon.run("acme==1.0", PRINT).log
    clone = daemon.run(own.record, PRINT, repository=repository)
    assert "acme is private" in clone.log
    assert "hunter2" not in own.log + clone.log + "".join(clone.record)


@pytest.mark.release
def test_a_folder_of_wheels_in_the_repository_supplies_the_task_and_its_clone(cluster, index):
    publish_acme(index, "/simple", "public")
    publish_acme(index, "/private", "private", "2.0")
    wheel = "acme-2.0-py3-none-any.whl"
    repository = {
        "requirements.txt": "-r deps/own.txt\n",
        "deps/own.txt": f"-i {default_index()}\n-f wheels\nacme\nplain\n",
        f"deps/wheels/{wheel}": index.files[f"/private/{wheel}"],
    }
    task = cluster.daemon(worker="cpu").run(program=PRINT, repository=repository)
    assert pins(task) == ["--find-links deps/wheels", "acme==2.0", "plain==1.0"]
    clone = cluster.daemon(worker="cpu").run(task.record, PRINT, repository=repository)
    assert "acme is private" in task.log
    assert "acme is private" in clone.log


@pytest.mark.parametrize(
    "flags", ["[]", pytest.param('["--prefer-binary"]', marks=pytest.mark.release)], ids=["uv", "pip"]
)
def test_checkouts_are_installed_in_the_place_of_namesakes_and_keep_their_urls(
    cluster, index, tmp_path, git, flags
):
    """Without us, pip records the first as a pin, and the agent asks the index for the second."""
    classic, local = Project(tmp_path, "classic"), Project(tmp_path, "local", setup="")
    classic.files = {"setup.py": SETUP, "classic.py": "TORCH = None"}
    classic.commit(), local.commit()
    for name in ("classic", "local"):
        index.add(f"/simple/{name}-1.0-py3-none-any.whl")
    for wheel in tools.downloaded_wheels("setuptools").glob("*.whl"):
        index.files[f"/simple/{wheel.name}"] = wheel.read_bytes()
    config = f"{git.config}\nagent.package_manager.extra_pip_install_flags: {flags}"
    daemon = cluster.daemon(worker="cpu", config=config, environ=git.environ)
    daemon.run("classic\nlocal")

    text = f"{git.url}/{classic.stem}\n-e git+{local.folder.as_uri()}#egg=local\n"
    task = daemon.run(text, "import classic, local; classic.TORCH, local.TORCH")
    assert len(pins(task)) == 2
    for url in (f"{git.url}/{classic.stem}", f"git+{local.folder.as_uri()}"):
        assert any(url in line for line in task.record), task.record
    assert "hunter2" not in "".join([task.log, *task.record])
    assert ("the task's installer takes the list" in said(task)) == (flags != "[]")
