"""What an operator has told pip and the agent holds for the lists that we install."""

import json

import pytest

from tests.plugin.conftest import OLD_GPU, demand_login, pins, said, with_login
from tests.support.releases import publish_releases, torch_downloads
from tests.support.sources import Project
from tests.support.tools import find_python

pytestmark = pytest.mark.slow


def test_pips_file_gives_the_index_its_login_a_dead_extra_index_and_constraints(cluster, index, tmp_path):
    demand_login(index, "/simple")
    guard = index.intercept
    index.intercept = lambda handler: handler.reply(503) if "/dead" in handler.path else guard(handler)
    index.add("/simple/plain-2.0-py3-none-any.whl")
    (tmp_path / "limits.txt").write_text("torch<2.5\nplain<2\n")
    (tmp_path / "pip.conf").write_text(
        f"[global]\nindex-url = {with_login(index.pypi_url)}\nretries = 0\n"
        f"extra-index-url = {index.origin}/dead\nconstraint = {tmp_path / 'limits.txt'}\n"
    )
    environ = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "PIP_INDEX_URL": None, "UV_DEFAULT_INDEX": None}
    task = cluster.daemon(worker=OLD_GPU, environ=environ).run("torch\nplain")
    assert (task.installed["torch"], task.installed["plain"]) == ("2.4.0+cu118", "1.0")
    assert "/dead is left out" in said(task)
    assert "hunter2" not in task.log + json.dumps(task.requirements)


def test_the_agents_index_flags_and_its_priority_and_post_packages_apply(cluster, index, tmp_path):
    library = "nvidia_cublas_cu11-11.11.3.6-py3-none-any.whl"
    index.files[f"/private/{library}"] = index.files.pop(f"/simple/{library}")
    (tmp_path / "limits.txt").write_text("torch==2.4.0\n")
    late = Project(tmp_path, "late", setup="import plain, torch.version\n")
    late.publish(index)
    manager = {
        "extra_index_url": [f"{index.origin}/private"],
        "extra_pip_install_flags": ["-c", str(tmp_path / "limits.txt"), "--no-build-isolation"],
        "priority_packages": ["trainer"],
        "post_packages": ["late"],
        "post_optional_packages": ["absent"],
    }
    daemon = cluster.daemon(worker=OLD_GPU, config=f"agent.package_manager: {json.dumps(manager)}")
    task = daemon.run("late\nabsent\ntrainer\nplain\ntorch==2.4.0")
    assert late.torches == ["2.4.0+cu118"]
    assert pins(task) == ["filelock==3.0", "late==1.0", "plain==1.0", "torch==2.4.0", "trainer==1.0"]
    assert torch_downloads(index) == ["/whl/cu118 2.4.0+cu118"]
    assert "nvidia-cublas-cu11" in task.installed


@pytest.mark.release
def test_a_flag_that_only_pip_knows_leaves_it_the_list_beside_the_chosen_torch(cluster, index):
    config = 'agent.package_manager.extra_pip_install_flags: ["--prefer-binary"]'
    task = cluster.daemon(worker=OLD_GPU, config=config).run("trainer\nplain")
    assert "it is set to use --prefer-binary" in said(task)
    assert pins(task) == ["filelock==3.0", "plain==1.0", "torch==2.6.0", "trainer==1.0"]
    assert torch_downloads(index) == ["/whl/cu118 2.6.0+cu118"]


@pytest.mark.release
def test_a_task_gets_the_pip_and_the_setuptools_that_it_pins_and_records_them(cluster):
    cluster.publish_pip("23.2.1")
    # pip cannot replace the links that make the tests' other venvs quick.
    daemon = cluster.daemon(worker="cpu", environ={"VIRTUALENV_SYMLINK_APP_DATA": "0"})
    built, cached = (daemon.run("pip==23.2.1\nsetuptools<70\ntorch==2.4.0") for _ in range(2))
    assert "Using Cached environment" in cached.log
    for task in (built, cached):
        assert (task.installed["pip"], task.installed["setuptools"]) == ("23.2.1", "69.5.1")
        assert pins(task) == ["filelock==3.0", "pip==23.2.1", "setuptools<70", "torch==2.4.0"]


@pytest.mark.parametrize(
    ("agents", "tasks", "store_gb"),
    [("3.8", "3.6", "1"), pytest.param("3.9", "3.9", "0", marks=pytest.mark.release)],
)
def test_pip_20_stays_though_it_knows_no_new_wheel_and_takes_a_freeze_with_conflicts(
    cluster, index, agents, tasks, store_gb
):
    """The task's Python decides too, whatever the description says."""
    tag = f"cp{tasks.replace('.', '')}"
    publish_releases(index, tag, "manylinux_2_28_x86_64", abi=f"{tag}m" if tasks == "3.6" else tag)
    index.add("/simple/stubborn-1.0-py3-none-any.whl", ["filelock<3"])
    daemon = cluster.daemon(
        worker=OLD_GPU,
        python=find_python(agents),
        python_binary=find_python(tasks),
        # The pip 18 that Python 3.6 comes with cannot read the second.
        environ={"AGENT_TORCH_WHEEL_CACHE_GB": store_gb, "PIP_NO_CACHE_DIR": None},
    )
    task = daemon.run("torch==2.4.0\nfilelock==3.0\nstubborn", "import torch, stubborn")
    assert (task.installed["torch"], task.installed["pip"]) == ("2.4.0+cu118", "20.1.1")
    assert f"Python {tasks}" in said(task)
    assert pins(task) == ["filelock==3.0", "stubborn==1.0", "torch==2.4.0"]
