"""Installed outside the checkout, in each way that a user might."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.record import samples
from tests.support import tools
from tests.support.agent import NEWEST_AGENT, ROOT

pytestmark = pytest.mark.slow


def run(*command, **options):
    words = [str(part) for part in command]
    return subprocess.run(
        words, env=tools.REGISTRY_ENVIRON, check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository of the working tree as it is, with the sdist of it and the wheel of that sdist."""
    repository = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--message=All"]):
        run(*git, *step, cwd=repository)
    dist = tmp_path_factory.mktemp("dist")
    run(find_uv_bin(), "build", "--python", sys.executable, "--out-dir", dist, repository)
    (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{repository.as_uri()}", "checkout": repository}


def files_in(prefix):
    return {path for path in prefix.rglob("*") if path.is_file() and "__pycache__" not in path.parts}


@pytest.mark.parametrize(
    ("source", "installer"),
    [pytest.param("sdist", "pip", marks=pytest.mark.release), ("git", "pip"), ("wheel", "uv")],
)
def test_it_works_beside_an_agent_and_leaves_a_clean_one_behind(sources, source, installer, tmp_path):
    prefix = tmp_path / "agent"
    python, command = prefix / "bin/python", prefix / "bin/agent-torch"
    uv = [find_uv_bin(), "pip"]
    run(sys.executable, "-m", "venv", prefix)
    run(*uv, "install", "--python", python, f"clearml-agent=={NEWEST_AGENT}", "pip>=23")
    if installer == "pip":
        run(python, "-m", "pip", "install", sources[source])
    else:
        run(*uv, "install", "--python", python, sources[source])

    def ours(*arguments):
        environ = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
        words = [command, *arguments, "--json"]
        done = subprocess.run(
            words, cwd=tmp_path, env=environ, input=b"torch==2.8.0", stdout=subprocess.PIPE, check=True
        )
        return json.loads(done.stdout)

    assert ours("resolve", "-", "--worker", "h100", "--offline")["backend"] == "cu129"
    assert ours("detect")["os"] == "linux"
    assert ours("status")["active"]
    package = Path(ours("table", "show")["path"]).parent.parent
    assert prefix in package.parents
    assert (package / "py.typed").exists()
    assert [
        path.name for path in package.parent.iterdir() if path.name in ("tests", "benchmarks", "_build.py")
    ] == []

    if installer == "pip":
        run(python, "-m", "pip", "uninstall", "--yes", "clearml-agent-torch")
    else:
        run(*uv, "uninstall", "--python", python, "clearml-agent-torch")
    assert [path for path in files_in(prefix) if "agent_torch" in str(path) or path == command] == []
    started = subprocess.run(
        [python, "-c", "import clearml_agent.commands.worker"], cwd=tmp_path, capture_output=True
    )
    assert (started.returncode, b"agent_torch" in started.stderr) == (0, False)


@pytest.mark.parametrize(
    "release",
    ["3.8", *(pytest.param(f"3.{minor}", marks=pytest.mark.release) for minor in range(9, 13)), "3.13"],
)
def test_each_source_installs_and_runs_on_each_python(sources, release, tmp_path):
    """A lock file needs the TOML reader that Pythons before 3.11 lack, and an environment needs YAML."""
    records = {"uv.lock": samples.UV_LOCK, "environment.yml": samples.ENVIRONMENT}
    for name, text in records.items():
        (tmp_path / name).write_text(text)
    for source in ("wheel", "sdist", "git"):
        prefix = tmp_path / source
        run(find_uv_bin(), "venv", "--no-project", "--python", tools.find_python(release), prefix)
        run(find_uv_bin(), "pip", "install", "--python", prefix / "bin/python", sources[source])
        for name in records:
            resolve = ["resolve", name, "--worker", "cpu", "--offline", "--json"]
            assert json.loads(run(prefix / "bin/agent-torch", *resolve, cwd=tmp_path))["backend"] == "cpu"


def test_the_readmes_first_command_needs_no_route_to_the_index(sources, index, tmp_path):
    index.intercept = lambda handler: handler.reply(403)
    arguments = ["--index-url", index.url, "--worker", "cpu"]
    environ = {**tools.REGISTRY_ENVIRON, "AGENT_TORCH_CACHE_DIR": str(tmp_path), "PYTHON": sys.executable}
    done = subprocess.run(
        [sources["checkout"] / "tools/example", *arguments], env=environ, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "torch-2.9.1%2Bcpu-cp311" in done.stdout
    assert "using the static table" in done.stderr
