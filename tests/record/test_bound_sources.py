"""Each package comes from the source that its record gives it, though the public index has a namesake."""

import base64
import hashlib
import json
import subprocess
import sys
from urllib.parse import quote

import pytest

import agent_torch
from agent_torch.cli.main import main
from agent_torch.environment.distributions import installed_packages
from agent_torch.environment.uv import uv_program
from agent_torch.record.formats import read_file
from tests.record.samples import uv_package
from tests.requirements.helpers import code, installs, worker
from tests.support.index import Index
from tests.support.releases import add_torch, publish_xla
from tests.support.wheels import build_wheel

ANY = "py3-none-any.whl"
OURS = {"acme/ours.py": ""}


class Site:
    """A project's folder, the public indexes, and a team's own on another server."""

    def __init__(self, folder, public, team):
        self.folder, self.public, self.team = folder / "project", public, team
        self.folder.mkdir()
        self.url = f"{team.origin}/team"
        self._venv = folder / "venv"
        for backend in ("cpu", "cu126"):
            add_torch(public, f"/whl/{backend}", f"2.8.0+{backend}")
        for name in ("acme-1.0", "acme-9.0", "lib-1.0", "lib-2.0", "core-9.0"):
            public.add(f"/simple/{name}-{ANY}")
        team.add(f"/team/acme-1.0-{ANY}", files=OURS)

    def write(self, name, *rows):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(rows).replace("TEAM", self.url))
        return path

    def project(self, needs, *rows):
        head = f'[project]\nname = "demo"\nversion = "1"\ndependencies = {json.dumps(needs)}'
        return self.write("pyproject.toml", head, *rows)

    def locked(self, server, path):
        """A package of a uv.lock."""
        folder, _, file = path.rpartition("/")
        name, version = file.split("-")[:2]
        wheel = f'url = "{server.origin}{quote(path)}", hash = "sha256:{digest(server, path)}"'
        source = f'source = {{ registry = "{server.origin}{folder}" }}'
        return f'name = "{name}"\nversion = "{version}"\n{source}\nwheels = [{{ {wheel} }}]'

    def uv_lock(self, *packages, root="virtual"):
        packages = (self.locked(self.public, f"/whl/cpu/torch-2.8.0+cpu-{ANY}"), *packages)
        needs = ", ".join(f"{{ {package.splitlines()[0]} }}" for package in packages)
        project = f'name = "demo"\nversion = "1"\nsource = {{ {root} = "." }}\ndependencies = [{needs}]'
        tables = (f"[[package]]\n{package}" for package in (project, *packages))
        return self.write("uv.lock", 'version = 1\nrequires-python = ">=3.8"', *tables)

    def install(self, record, on="cpu"):
        """The exit status. The environment seems to have pip, whose rules let a namesake win."""
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self._venv], check=True)
        info = next(self._venv.glob("lib/*/site-packages")) / "pip-25.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: pip\nVersion: 25.0\n")
        (info / "RECORD").write_text("")
        return main(["install", str(record), "--python", str(self._venv / "bin/python"), "--worker", on])

    def resolve(self, record, on="cpu"):
        return agent_torch.resolve(record, worker=worker(on))

    @property
    def installed(self):
        packages = installed_packages(str(self._venv / "bin/python"))
        return {name: str(package.version) for name, package in packages.items() if name != "pip"}

    @property
    def has_our_acme(self):
        return any(self._venv.glob("lib/*/site-packages/acme/ours.py"))


def digest(server, path):
    return hashlib.sha256(server.files[path]).hexdigest()


@pytest.fixture
def site(index, tmp_path, monkeypatch):
    for name, value in {"AGENT_TORCH_INDEX_URL": index.url, **index.other_hosts}.items():
        monkeypatch.setenv(name, value)
    with Index() as team:
        yield Site(tmp_path, index, team)


UV_INDEX = '[[tool.uv.index]]\nname = "team"\nurl = "TEAM"'
UV_SOURCE = '[tool.uv.sources]\nacme = { index = "team" }'
POETRY_INDEX = '[[tool.poetry.source]]\nname = "team"\nurl = "TEAM"'
POETRY_SOURCE = '[tool.poetry.dependencies]\nacme = { source = "team" }'
BINDINGS = {
    "uv's explicit": [UV_SOURCE, UV_INDEX, "explicit = true"],
    "uv's first": [UV_INDEX],
    "uv's default": [UV_INDEX, "default = true"],
    "uv's flat": [UV_SOURCE, UV_INDEX.replace("TEAM", "TEAM/acme/"), 'explicit = true\nformat = "flat"'],
    "poetry's explicit": [POETRY_SOURCE, POETRY_INDEX, 'priority = "explicit"'],
    "poetry's primary": [POETRY_INDEX],
}


@pytest.mark.parametrize("rows", BINDINGS.values(), ids=list(BINDINGS))
def test_a_projects_index_supplies_its_package(site, rows):
    project = site.project(["torch==2.8.0", "acme>=1"], *rows)
    assert site.install(project) == 0
    assert site.has_our_acme
    text = site.resolve(project).text
    assert f"acme @ {site.url}/acme-1.0" in text or f"--index-url {site.url}" in text


def test_an_explicit_index_supplies_nothing_else(site):
    site.team.add(f"/team/lib-7.0-{ANY}")
    project = site.project(["acme", "lib"], *BINDINGS["uv's explicit"])
    assert site.install(project) == 0
    assert site.installed == {"acme": "1.0", "lib": "2.0"}


@pytest.mark.parametrize(
    "rows",
    [
        [UV_INDEX],
        ['[tool.uv]\nconstraint-dependencies = ["acme"]', UV_SOURCE, UV_INDEX, "explicit = true"],
    ],
    ids=["first", "constraint"],
)
def test_a_package_that_only_another_needs_is_bound_too(site, rows):
    site.public.add(f"/simple/app-1.0-{ANY}", ["acme"])
    assert site.install(site.project(["app"], *rows)) == 0
    assert site.has_our_acme


@pytest.mark.parametrize("name", ["uv's explicit", "uv's first"])
def test_no_namesake_stands_in_while_the_index_is_down(site, name):
    site.team.intercept = lambda handler: handler.reply(401)
    assert site.install(site.project(["acme"], *BINDINGS[name])) != 0
    assert site.installed == {}


def test_a_verdict_asks_no_index_that_only_the_record_names(site):
    project = site.project(["torch==2.8.0", "acme"], UV_INDEX)
    assert main(["matrix", str(project), "--fleet", "cpu"]) == 0
    assert site.team.requests == []


def test_an_index_that_only_looks_like_pytorchs_is_kept(site):
    site.team.add(f"/whl/cu126/acme-1.0-{ANY}", files=OURS)
    record = site.write("in.txt", f"--index-url {site.team.url}/cu126", "torch==2.8.0", "acme")
    assert site.install(record) == 0
    assert (site.has_our_acme, site.installed["torch"]) == (True, "2.8.0+cpu")


def test_a_mirrors_option_stays_only_for_a_package_of_the_teams(site):
    option = f"--index-url {site.public.url}/cu126"
    record = site.write("in.txt", option, "torch==2.8.0", "acme")
    site.public.add(f"/whl/cu126/acme-1.0-{ANY}", files=OURS)
    assert option in code(site.resolve(record).text)
    assert option not in code(site.resolve(site.write("in.txt", option, "torch==2.8.0", "numpy")).text)


@pytest.mark.parametrize("option", ["--extra-index-url TEAM", "-f TEAM/torch/", "-f wheels"])
def test_a_suffix_that_a_listed_source_has_is_taken_from_there(site, option):
    add_torch(site.team, "/team", "2.8.0+acme", backend="cpu")
    file = f"torch-2.8.0+acme-{ANY}"
    site.write(f"wheels/{file}").write_bytes(site.team.files[f"/team/{file}"])
    assert site.install(site.write("in.txt", option, "torch==2.8.0+acme")) == 0
    assert site.installed == {"torch": "2.8.0+acme"}


def test_a_suffix_that_no_listed_source_has_gives_the_usual_build(site):
    record = site.write("in.txt", "--extra-index-url TEAM", "torch==2.8.0+acme")
    assert "/whl/cpu/" in installs(site.resolve(record))["torch"]


def poetry_lock(site):
    file = f'{{ file = "acme-1.0-{ANY}", hash = "sha256:{digest(site.team, f"/team/acme-1.0-{ANY}")}" }}'
    return site.write(
        "poetry.lock",
        f'[[package]]\nname = "acme"\nversion = "1.0"\ngroups = ["main"]\nfiles = [{file}]',
        'source = { type = "legacy", url = "TEAM", reference = "team" }',
        '[metadata]\nlock-version = "2.1"\npython-versions = "*"\ncontent-hash = "0"',
    )


def pylock(site):
    hashes = f'hashes = {{ sha256 = "{digest(site.team, f"/team/acme-1.0-{ANY}")}" }}'
    wheels = f'wheels = [{{ url = "TEAM/acme-1.0-{ANY}", {hashes} }}]'
    return site.write("pylock.toml", 'lock-version = "1.0"\n[[packages]]\nname = "acme"', wheels)


def uv_lock(site):
    return site.uv_lock(site.locked(site.team, f"/team/acme-1.0-{ANY}"))


@pytest.mark.parametrize("write", [uv_lock, poetry_lock, pylock])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_lock_gives_the_very_file_or_nothing(site, write, is_replaced):
    lock = write(site)
    if is_replaced:
        site.team.add(f"/team/acme-1.0-{ANY}", files={**OURS, "acme/more.py": ""})
    assert (site.install(lock) == 0, site.has_our_acme) == (not is_replaced, not is_replaced)


def test_a_package_without_a_hash_switches_no_other_hash_off(site, capsys):
    unhashed = f'name = "lib"\nversion = "1.0"\nsource = {{ url = "{site.public.pypi_url}/lib-1.0-{ANY}" }}'
    lock = site.uv_lock(site.locked(site.team, f"/team/acme-1.0-{ANY}"), unhashed)
    site.team.add(f"/team/acme-1.0-{ANY}")
    assert site.install(lock) != 0
    assert site.installed == {}
    assert "acme" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["lock", "pin", "url"])
def test_the_recorded_hash_of_torch_holds_for_the_same_file_only(site, form):
    path = f"/whl/cpu/torch-2.8.0+cpu-{ANY}"
    line = "torch==2.8.0+cpu" if form == "pin" else f"torch @ {site.public.origin}{quote(path)}"
    hashed = f"{line} --hash=sha256:{digest(site.public, path)}"
    record = site.uv_lock() if form == "lock" else site.write("in.txt", hashed)
    site.public.add(path, files={"torch/other.py": ""})
    with pytest.raises(agent_torch.NoBuildError, match="is not the file that"):
        site.resolve(record)
    assert "cu126" in installs(site.resolve(record, "a100"))["torch"]


@pytest.mark.parametrize("form", ["lock", "list"])
@pytest.mark.skipif(not (3, 10) <= sys.version_info < (3, 14), reason="torch_xla 2.8 is not for this Python")
def test_a_hashed_record_gets_its_xla_runtime(site, form):
    publish_xla(site.public)
    hashed = f"torch==2.8.0+cpu --hash=sha256:{digest(site.public, f'/whl/cpu/torch-2.8.0+cpu-{ANY}')}"
    assert site.install(site.uv_lock() if form == "lock" else site.write("in.txt", hashed), "tpu-v5e") == 0
    assert {"torch-xla", "libtpu", "absl-py"} < set(site.installed)


def test_a_lock_holds_against_what_its_packages_ask_for(site):
    """So it is after uv's overrides and exclusions."""
    site.team.add(f"/team/app-1.0-{ANY}", ["lib>=2", "acme>=2", "core"])
    others = (site.locked(site.team, f"/team/{name}-1.0-{ANY}") for name in ("app", "acme"))
    lock = site.uv_lock(*others, site.locked(site.public, f"/simple/lib-1.0-{ANY}"))
    lock.write_text(f'{lock.read_text()}\n[manifest]\nexcludes = ["core"]')
    assert site.install(lock) == 0
    assert site.installed == {"torch": "2.8.0+cpu", "app": "1.0", "acme": "1.0", "lib": "1.0"}


@pytest.mark.parametrize(
    ("setting", "versions"),
    [
        ('constraint-dependencies = ["lib<3,!=2.0", "acme<2"]', {"lib": "1.0"}),
        ('override-dependencies = ["lib==1.0"]', {"lib": "1.0"}),
        ("override-dependencies = [\"lib; os_name == 'never'\"]", {}),
        ('exclude-dependencies = ["lib"]', {}),
    ],
)
def test_uvs_limits_hold_for_what_the_project_does_not_list(site, setting, versions):
    site.public.add(f"/simple/app-1.0-{ANY}", ["lib>=2" if "override" in setting else "lib"])
    assert site.install(site.project(["app"], "[tool.uv]", setting)) == 0
    assert site.installed == {"app": "1.0", **versions}


def test_an_override_of_torch_holds_against_a_packages_pin(site):
    site.public.add(f"/simple/app-1.0-{ANY}", ["torch==2.4.0"])
    assert site.install(site.project(["app"], "[tool.uv]", 'override-dependencies = ["torch==2.8.0"]')) == 0
    assert site.installed == {"app": "1.0", "torch": "2.8.0+cpu"}


BACKEND = """
import pathlib, shutil
def build_editable(folder, *args, **kwargs):
    return pathlib.Path(shutil.copy("demo-1-py3-none-any.whl", folder)).name
"""


def test_a_project_that_uv_locked_for_another_build_is_installed_whole(site):
    site.write("backend.py", BACKEND)
    site.write(f"demo-1-{ANY}").write_bytes(build_wheel(f"demo-1-{ANY}", ["torch", "acme"]))
    site.project(
        ["torch", "acme"],
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
        f'{UV_SOURCE}\ntorch = {{ index = "gpu" }}\n{UV_INDEX}\nexplicit = true',
        f'[[tool.uv.index]]\nname = "gpu"\nurl = "{site.public.url}/cu126"\nexplicit = true',
    )
    subprocess.run([uv_program(), "lock", "-q", "-p", sys.executable], cwd=site.folder, check=True)
    assert site.install(site.folder / "uv.lock") == 0
    assert site.installed == {"demo": "1", "acme": "1.0", "torch": "2.8.0+cpu"}
    assert site.has_our_acme


def test_a_locked_project_is_installed_if_its_code_is_there(site):
    lock = site.uv_lock(root="editable")
    site.project([])
    assert read_file(lock).for_worker(worker("cpu")).project is None
    site.write("demo/__init__.py")
    assert read_file(lock).for_worker(worker("cpu")).project.code == f"-e {site.folder.as_uri()}"


def test_a_package_that_cannot_work_is_refused_if_declared_and_dropped_from_a_list(site):
    needs = ["torch==2.8.0", "flash-attn==2.8.3"]
    with pytest.raises(agent_torch.NoBuildError, match="flash-attn"):
        site.resolve(site.project(needs), "t4")
    assert "flash-attn" not in installs(site.resolve(site.write("in.txt", *needs), "t4"))


def test_a_locked_framework_without_a_variant_for_the_worker_is_refused(site):
    cupy = uv_package("cupy-cuda12x", "13.3.0").partition("[[package]]\n")[2]
    assert "cupy-cuda12x" in installs(site.resolve(site.uv_lock(cupy), "a100"))
    with pytest.raises(agent_torch.NoBuildError, match=r"cupy-cuda12x.*no variant for cpu"):
        site.resolve(site.uv_lock(cupy))


def test_a_vendors_torch_stays_though_its_index_is_the_locks_main_one(site):
    path = "/simple/torch-2.8.0-cp310-cp310-linux_aarch64.whl"
    url = site.team.add(path)
    root = 'name = "demo"\nversion = "1"\nsource = { virtual = "." }\ndependencies = [{ name = "torch" }]'
    lock = site.write(
        "uv.lock",
        'version = 1\nrequires-python = ">=3.8"',
        "[[package]]",
        root,
        "[[package]]",
        site.locked(site.team, path),
    )
    plan = agent_torch.resolve(lock, worker=worker("cpu", arch="aarch64", python="3.10"))
    assert installs(plan)["torch"] == f"torch @ {url} --hash=sha256:{digest(site.team, path)}"


def test_a_member_has_its_workspaces_sources_and_finds_its_siblings(site):
    workspace = '[tool.uv.workspace]\nmembers = ["*"]'
    site.project([], workspace, UV_SOURCE, "two = { workspace = true }", UV_INDEX, "explicit = true")
    site.write("two/pyproject.toml", '[project]\nname = "two"')
    member = site.write("one/pyproject.toml", '[project]\nname = "one"\ndependencies = ["two", "acme"]')
    lines = read_file(member).for_worker(worker("cpu")).lines
    assert {line.code: line.index for line in lines} == {
        f"-e {(site.folder / 'two').as_uri()}": "",
        "acme": site.url,
    }


def test_a_pylock_keeps_the_path_of_a_wheel(site):
    site.write(f"dist/acme-1.0-{ANY}").write_bytes(site.team.files[f"/team/acme-1.0-{ANY}"])
    lock = pylock(site)
    lock.write_text(lock.read_text().replace(f'url = "{site.url}/', 'path = "dist/'))
    assert site.install(lock) == 0
    assert (site.has_our_acme, site.team.requests) == (True, [])


@pytest.mark.parametrize("name", ["uv's explicit", "uv's first"])
@pytest.mark.parametrize("password", ["hunter2", "hunter3"])
def test_an_indexs_password_is_used_and_never_shown(site, capsys, name, password):
    login = "Basic " + base64.b64encode(b"me:hunter2").decode()
    site.team.intercept = lambda handler: handler.headers["Authorization"] != login and handler.reply(401)
    site.url = site.url.replace("://", f"://me:{password}@")
    project = site.project(["torch==2.8.0", "acme"], *BINDINGS[name])
    assert (site.install(project) == 0) == site.has_our_acme == (password == "hunter2")
    main(["resolve", str(project), "--worker", "cpu", "--json"])
    main(["matrix", str(project), "--fleet", "cpu"])
    assert "hunter" not in "".join(capsys.readouterr())
