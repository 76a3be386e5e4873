"""uv and conda as installers of a list, each the real program."""

import pytest

from tests.plugin.conftest import OLD_GPU, first_in_ci, pins, said
from tests.support import tools
from tests.support.releases import torch_downloads

pytestmark = pytest.mark.slow


def programs_of(package):
    return tools.virtual_environment(package) / "bin"


@pytest.mark.parametrize("version", first_in_ci("3.0.3", "2.0.7"))
def test_uv_installs_the_chosen_builds_listed_or_not(cluster, index, version):
    config = "agent.package_manager { type: uv, uv_replace_pip: true }"
    uv = programs_of("uv")
    daemon = cluster.daemon(worker=OLD_GPU, config=config, path=[uv], version=version)
    steered = daemon.run("trainer")
    assert "pip" not in steered.installed
    assert steered.installed["torch"] == "2.6.0+cu118"
    listed = daemon.run("torch==2.4.0+cu121\ntorchvision\ntrainer")
    assert (listed.installed["torch"], listed.installed["torchvision"]) == ("2.4.0+cu118", "0.19.0+cu118")
    assert pins(listed) == ["filelock==3.0", "torch==2.4.0", "torchvision==0.19.0", "trainer==1.0"]
    assert set(torch_downloads(index)) == {"/whl/cu118 2.6.0+cu118", "/whl/cu118 2.4.0+cu118"}


@pytest.mark.release
def test_a_uv_project_runs_with_uvs_cache_switched_on(cluster):
    project = '[project]\nname = "own"\nversion = "1"\ndependencies = ["plain"]\n'
    config = "agent.package_manager.type: uv"
    daemon = cluster.daemon(
        worker="cpu", config=config, environ={"UV_NO_CACHE": None}, path=[programs_of("uv")]
    )
    assert "plain" in daemon.run(repository={"pyproject.toml": project}).installed


@pytest.mark.release
def test_in_conda_mode_pip_gets_the_family_unless_the_task_has_conda_packages(cluster, index):
    """On agent 1.9: with or without us, 2.0.7 and 3.0.3 build a conda environment and then fail to start."""
    pip = {name: value for name, value in tools.installer_environ(index).items() if name.startswith("PIP_")}
    environ = {
        **pip,
        "CONDA_CHANNELS": "conda-forge",
        "CONDA_DEFAULT_CHANNELS": "conda-forge",
        "CONDA_PKGS_DIRS": str(tools.TOOLS / "conda-packages"),
        "CONDA_LOCAL_REPODATA_TTL": "86400",
        "CONDA_NUMBER_CHANNEL_NOTICES": "0",
        "CONDA_NOTIFY_OUTDATED_CONDA": "false",
        # With any other value, the agent adds gigabytes of CUDA toolkit to every conda environment.
        "CUDA_VERSION": "0",
    }
    daemon = cluster.daemon(
        worker=OLD_GPU,
        config='agent.package_manager { type: conda, conda_channels: ["conda-forge"] }\n'
        'agent.venvs_cache.path: ""',
        environ=environ,
        # That agent passes an option that conda 25 has dropped.
        path=[tools.conda_environment("conda=24") / "condabin"],
        registries=True,
        version="1.9.3",
        started=False,
    )
    task = daemon.execute("torch==2.4.0\nnvidia-cublas-cu12==12.1.3.1\nsix", timeout=900)
    assert task.installed["torch"] == "2.4.0+cu118"
    assert "Conda: Trying to install requirements:\n['six']" in task.log
    assert "six" in task.installed
    assert "nvidia-cublas-cu12" not in task.installed

    # The agent sends such a name to pip, in a step that then has to bring the family too.
    index.add("/simple/clearml_trainer-1.0-py3-none-any.whl", ["torch"])
    from_file = daemon.execute(repository={"requirements.txt": "clearml_trainer\ntorch==2.6.0"}, timeout=900)
    assert (from_file.installed["torch"], from_file.installed["clearml-trainer"]) == ("2.6.0+cu118", "1.0")
    assert torch_downloads(index) == ["/whl/cu118 2.4.0+cu118", "/whl/cu118 2.6.0+cu118"]

    own = daemon.execute({"conda": "six", "pip": "six\nplain"}, timeout=900)
    day, verdict = said(own).splitlines()
    assert day.startswith("agent-torch: as of ")
    assert verdict == "agent-torch: the task brings its own conda packages, so nothing is rewritten"
    assert {"six", "plain"} <= set(own.installed)

    gone = daemon.execute("six @ file:///gone/six-1.16.0-py3-none-any.whl", timeout=900, expect="failed")
    assert "there is no such path" in gone.log
