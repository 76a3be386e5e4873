"""What binds an install from outside the list's own lines, and what it must leave working."""

import subprocess

import pytest

from agent_torch.cli.main import main
from tests.install.environments import with_each_installer
from tests.support import tools
from tests.support.index import Index
from tests.support.interruptions import imported_version
from tests.support.releases import add_package, add_torch, torch_downloads
from tests.support.sources import Project

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("include", ["-r {url}", "-c {url}", "-r ${{PINS}}/pins.txt"])
def test_a_pin_in_an_include_binds_torch(uv_env, index, monkeypatch, include):
    index.files["/files/pins.txt"] = b"torch==2.4.0\n"
    monkeypatch.setenv("PINS", f"{index.origin}/files")
    uv_env.install(include.format(url=f"{index.origin}/files/pins.txt") + "\ntorch\n")
    assert uv_env.versions == {"torch": "2.4.0+cpu"}


def test_a_version_in_a_variable_gets_the_workers_build(uv_env, monkeypatch):
    monkeypatch.setenv("RELEASE", "2.4.0")
    uv_env.install("torch==${RELEASE}\n", "--strict")
    assert uv_env.versions == {"torch": "2.4.0+cpu"}


def test_an_include_that_is_gone_changes_nothing(uv_env, index):
    assert "/files/pins.txt" in uv_env.install(f"-r {index.origin}/files/pins.txt\ntorch\n", status=3)
    assert uv_env.versions == {}


@pytest.mark.parametrize(
    ("env", "variable"),
    [("local-pip", "PIP_CONSTRAINT"), ("uv", "UV_CONSTRAINT"), ("uv", "UV_OVERRIDE")],
    indirect=["env"],
)
def test_the_installers_own_limits_bind_torch(env, index, tmp_path, monkeypatch, variable):
    add_package(index, "trainer", "torch", "numpy")
    (tmp_path / "limits.txt").write_text("torch==2.4.0\nnumpy<2\n")
    monkeypatch.setenv(variable, str(tmp_path / "limits.txt"))
    env.install("trainer\n")
    assert env.versions == {"trainer": "1.0", "torch": "2.4.0+cpu", "numpy": "1.26.4"}


def test_a_pin_that_the_installers_constraint_rules_out_is_refused(new_environment, tmp_path, monkeypatch):
    env = new_environment("local-pip")
    (tmp_path / "limits.txt").write_text("torch<2.5\n")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "limits.txt"))
    assert "limits.txt" in env.install("torch==2.8.0\n", status=1)
    assert env.versions == {}


def test_uvs_cut_off_date_binds_torch(uv_env, index, monkeypatch):
    def dated(handler):
        if handler.path != "/simple/torch/":
            return False
        page = index.page(handler.path)
        for version, year in (("2.4.0", 2024), ("2.8.0", 2025), ("2.16.0", 2026)):
            link = f'href="/simple/torch-{version}-'
            page = page.replace(link.encode(), f'data-upload-time="{year}-08-01T00:00:00Z" {link}'.encode())
        return handler.reply(200, page, {"Content-Type": "text/html"})

    index.intercept = dated
    monkeypatch.setenv("UV_EXCLUDE_NEWER", "2025-01-01")
    uv_env.install("torch\n")
    assert uv_env.versions == {"torch": "2.4.0+cpu"}


def test_a_failed_download_of_torch_upgrades_no_other_package(uv_env, index):
    uv_env.install("torch==2.4.0\nnumpy==1.26.4\n")
    index.intercept = lambda handler: handler.path.endswith("cpu-py3-none-any.whl") and handler.reply(404)
    uv_env.install("torch==2.8.0\nnumpy==2.2.0\n", status=3)
    assert uv_env.versions == {"torch": "2.4.0+cpu", "numpy": "1.26.4"}


def test_a_companion_that_an_installed_package_needs_follows_torch(uv_env, index):
    add_package(index, "detector", "torchvision")
    uv_env.install("torch==2.8.0\ndetector\n")
    uv_env.install("torch==2.8.0\n", worker="gpu")
    assert uv_env.versions == {"detector": "1.0", "torch": "2.8.0+cu126", "torchvision": "0.23.0+cu126"}


def test_a_patched_torch_that_meets_the_line_stays(uv_env, index):
    uv_env.put(add_torch(index, "/own", "2.4.0+acme", backend="cpu"))
    uv_env.install("torch>=2\n")
    assert (uv_env.versions, torch_downloads(index)) == ({"torch": "2.4.0+acme"}, [])


def test_a_build_from_one_index_is_not_taken_for_its_namesake_on_another(uv_env, index, tmp_path):
    ours, public = Project(tmp_path / "ours"), Project(tmp_path / "public")
    for folder in ("ours", "public"):
        (tmp_path / folder).mkdir()
    public.publish(index)
    with Index() as private:
        ours.publish(private)
        uv_env.install(f"--index-url {private.pypi_url}\ntorch==2.8.0\next==1.0\n")
    uv_env.install("torch==2.8.0\next==1.0\n")
    assert (len(ours.builds), len(public.builds)) == (1, 1)


def test_a_source_build_is_the_release_that_another_package_allows(uv_env, index, tmp_path):
    for version in ("1.0", "2.0"):
        Project(tmp_path, version=version).publish(index)
    add_package(index, "trainer", "ext<2")
    uv_env.install("torch==2.8.0\next\ntrainer\n")
    assert uv_env.versions["ext"] == "1.0"


@with_each_installer
def test_a_checkout_is_installed_with_what_it_needs(env, tmp_path):
    project = Project(tmp_path, "mine", setup="", requires=["plain", "torch<2.5"])
    commit = project.commit()
    env.install(f"mine @ {project.repository}@main\n")
    assert env.versions == {"mine": "1.0", "plain": "1.0", "torch": "2.4.0+cpu"}
    assert commit in next(env.site.glob("mine-*/direct_url.json")).read_text()


def test_a_freeze_that_only_the_legacy_resolver_accepts_is_installed_as_recorded(new_environment, index):
    env = new_environment("local-pip-legacy")
    add_package(index, "picky", "numpy<2", "plain")
    assert "Successfully installed" not in env.install("torch==2.8.0\npicky==1.0\nnumpy==2.2.0\n", "--strict")
    assert env.versions == {"torch": "2.8.0+cpu", "picky": "1.0", "numpy": "2.2.0", "plain": "1.0"}


@pytest.mark.parametrize("release", ["3.6", pytest.param("3.7", marks=pytest.mark.release)])
def test_an_environment_of_an_old_python(index, tmp_path, release):
    subprocess.run([tools.find_python(release), "-m", "venv", tmp_path / "venv"], check=True)
    add_torch(index, "/whl/cpu", "1.10.2+cpu", ["plain"])
    for name in ("plain", "numpy", "setuptools"):
        add_package(index, name)
    (tmp_path / "r.txt").write_text("torch==1.10.2\n")
    python = str(tmp_path / "venv/bin/python")
    options = ["--python", python, "--backend", "cpu", "--index-url", index.url]
    assert main(["install", str(tmp_path / "r.txt"), *options]) == 0
    assert (imported_version(python), imported_version(python, "plain")) == ("1.10.2+cpu", "1.0")
