"""What only conda has, with the real uv against a loopback index."""

import pytest
from packaging.version import Version

from agent_torch.lock.conda_pins import is_the_same_project
from agent_torch.lock.nearest import Neighbours
from agent_torch.model.line import Provenance
from agent_torch.record.formats import read_record
from agent_torch.record.freezes import with_provenance
from tests.install.environments import Environment
from tests.support.index import Index
from tests.support.releases import publish_bare_releases
from tests.support.sources import Project

CHECK = ("resolve", "--check", "--worker", "cpu", "--json")


@pytest.fixture
def uv_env(tmp_path, index, monkeypatch, capfd):
    publish_bare_releases(index)
    return Environment(tmp_path, "uv", index, monkeypatch, capfd)


def export(*specs, pip=()):
    return "\n".join(
        [
            "dependencies:",
            *(f"  - {spec}" for spec in specs),
            *["  - pip:"] * bool(pip),
            *(f"    - {line}" for line in pip),
        ]
    )


def publish(index, *releases):
    for release in releases:
        index.add(f"/simple/{release}-py3-none-any.whl")


def changes(result):
    return {change["before"]: change["after"] for change in result.json["changes"]}


def found(result, code):
    return [finding["message"] for finding in result.json["findings"] if finding["code"] == code]


@pytest.mark.parametrize(
    ("version", "below", "above", "as_python", "as_anything"),
    [
        ("1.2.3", None, "1.2.3.post1", True, True),
        ("1.2.3", "1.2.2", "1.3.0", True, True),
        ("1.2.3", "1.2.2", None, True, False),
        ("4.0.1", None, "4.1.2.30", True, False),
        ("0.9.1", "0.8", "0.10", True, False),
        ("0.1.2", "0.1.0", None, True, False),
        ("0.4.2", "0.0.1", None, False, False),
        ("0.4.2", None, "1.1.0", False, False),
        ("9.1", "0.0.1", None, False, False),
        ("1.0", None, None, False, False),
    ],
)
def test_the_numbering_tells_a_namesake(version, below, above, as_python, as_anything):
    around = Neighbours(*(text and Version(text) for text in (version, below, above)))
    assert is_the_same_project(around, Provenance.CONDA_PYTHON) is as_python
    assert is_the_same_project(around, Provenance.CONDA) is as_anything


@pytest.mark.parametrize(
    ("text", "marks"),
    [
        ("clyent==1.2.2\nacme==1.0", ["PIP", "PIP"]),
        ("six @ file:///croot/six_1/work\nacme==1.0", ["CONDA_PYTHON", "PIP_OR_CONDA"]),
        ("six @ file:///builddir/build/six\nclyent==1.2.2", ["PIP", "PIP"]),
        ("mkl-fft==1.3.1\nclyent==1.2.2\ndgl==1.1+cu118", ["CONDA_PYTHON", "CONDA_PYTHON", "PIP_OR_CONDA"]),
        (export("a=1.0", "b=1.0=py_0", pip=["clyent==1.2.2"]), ["CONDA", "CONDA_PYTHON", "PIP"]),
        (export("a=1.0=py_0", "b=1.0=py_0", pip=["a==1.0", "b==2.0"]), ["CONDA_PYTHON", "PIP"]),
    ],
)
def test_a_line_is_condas_only_where_the_record_shows_it(text, marks):
    document = with_provenance(read_record(text, "record", None))
    assert [line.provenance.name for line in document.flattened()] == marks


def test_an_export_names_pips_graphviz_as_conda_does():
    document = read_record(export("graphviz=2.50", pip=["python-graphviz==0.20.1"]), "record", None)
    assert [line.code for line in document.flattened()] == ["graphviz==0.20.1"]


def test_what_the_index_lacks_is_moved_or_left_out_and_named(run, index):
    publish(index, "near-1.2.1", "near-1.2.4", "near-2.0", "stranger-0.0.1", "ported-3.1")
    index.add("/simple/ported-3.0-py3-none-win_amd64.whl")
    absent = [f"tool{number}=1.0.{number}" for number in range(10)]
    specs = ["near=1.2.2=py_0", "stranger=9.1.0", "ported=3.0=py311_0", "plain=1.0=py_0", "open", *absent]
    result = run(export(*specs), *CHECK)
    assert changes(result) == {
        "near==1.2.2": "near==1.2.4",
        "ported==3.0": "ported==3.1",
        **dict.fromkeys(["stranger==9.1.0", "open", *(spec.replace("=", "==") for spec in absent)]),
    }
    (moved,), (dropped,) = found(result, "version-moved"), found(result, "package-dropped")
    assert moved.endswith("near==1.2.2 to 1.2.4, ported==3.0 to 3.1")
    assert "stranger==9.1.0 (the index's 0.0.1 may be another project), open, tool0==1.0.0" in dropped
    assert index.downloads == []


@pytest.mark.slow
@pytest.mark.release
def test_such_a_worker_is_degraded(run):
    workers = run(export("tool=1.0.0"), "matrix", "--check", "--fleet", "cpu", "--json").json["workers"]
    assert workers["cpu"]["verdict"] == "degraded"


@pytest.mark.parametrize(
    "text", [export("tool=1.0.0", pip=["plain==1.0.1"]), "tool @ file:///croot/tool_1/work\nplain==1.0.1"]
)
def test_a_line_that_may_be_pips_is_still_refused(run, text):
    result = run(text)
    assert (result.status, "plain==1.0.1" in result.err, "tool" in result.err) == (1, True, False)


@pytest.mark.slow
@pytest.mark.release
def test_nothing_is_left_out_without_mending(run, monkeypatch):
    monkeypatch.setenv("AGENT_TORCH_MEND", "false")
    assert run(export("tool=1.0.0")).status == 1


@pytest.mark.parametrize(("status", "withheld"), [(401, "/"), (403, "/"), (403, "/plain/"), (500, "/")])
def test_an_index_that_fails_or_refuses_the_login_is_no_evidence(run, monkeypatch, status, withheld):
    with Index() as private:
        private.intercept = lambda request: request.path.endswith(withheld) and request.reply(status)
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", private.pypi_url)
        monkeypatch.setenv("PIP_RETRIES", "0")
        result = run(export("plain=1.0.1=py_0"))
    assert result.status != 0
    assert "conda's" not in result.err


@pytest.mark.slow
@pytest.mark.release
def test_a_verdict_drops_nothing_that_the_files_own_index_may_have(run):
    with Index() as private:
        result = run(export("tool=1.0.0", pip=[f"--extra-index-url {private.pypi_url}"]), *CHECK)
        assert (changes(result), private.requests) == ({}, [])


def test_an_export_installs_with_its_pins_whatever_the_index_says_of_their_needs(uv_env):
    publish(uv_env.index, "base-1.0", "base-2.0", "near-1.2.1")
    uv_env.index.add("/simple/user-1.0-py3-none-any.whl", ["base<2"])
    log = uv_env.install(export("user=1.0=py_0", "near=1.2.2=py_0", "tool=1.0.0", pip=["base==2.0"]))
    assert uv_env.versions == {"user": "1.0", "base": "2.0", "near": "1.2.1"}
    assert all(code in log for code in ("[version-moved]", "[package-dropped]", "[conflict]"))
    uv_env.install(export("near=1.2.1=py_0", pip=["user==1.0", "base==2.0"]), status=1)


@pytest.mark.slow
@pytest.mark.release
def test_a_series_overrules_too_as_an_export_without_builds_has_no_other_pin(uv_env):
    publish(uv_env.index, "base-1.0", "base-2.0")
    uv_env.index.add("/simple/user-1.0-py3-none-any.whl", ["base<2"])
    uv_env.install(export("user=1.0", "base=2.0"))
    assert uv_env.versions == {"user": "1.0", "base": "2.0"}


@pytest.mark.slow
@pytest.mark.release
def test_a_freeze_of_a_conda_environment_installs(uv_env):
    publish(uv_env.index, "base-1.0", "clyent-1.2.1")
    uv_env.install("base @ file:///croot/base_1/work\ntool @ file:///croot/tool_1/work\nclyent==1.2.2")
    assert uv_env.versions == {"base": "1.0", "clyent": "1.2.1"}


@pytest.mark.slow
@pytest.mark.release
def test_a_pin_that_does_not_build_is_told_the_nearest_wheel(uv_env, tmp_path):
    Project(tmp_path, "codec", "10.1", setup="raise SystemExit('no ffmpeg')").publish(uv_env.index)
    publish(uv_env.index, "codec-9.0", "codec-10.4", "codec-12.0")
    uv_env.index.add("/simple/codec-10.2-py3-none-win_amd64.whl")
    log = uv_env.install("codec==10.1", status=(1, 3))
    assert (
        "hint: codec 10.1 has no wheel for this worker; the nearest release that has one is codec==10.4"
        in log
    )
