"""``--check`` with the real uv, against a loopback index."""

import json

import pytest

from tests.support.index import Index
from tests.support.releases import publish_xla
from tests.support.sources import sdist


def add_sdist(index, name, trace):
    """Its build would leave a trace."""
    index.files[f"/simple/{name}-1.0.tar.gz"] = sdist(
        f"{name}-1.0", {"setup.py": f"open({str(trace)!r}, 'w')"}
    )


def test_a_sound_list_passes_as_it_is_and_downloads_nothing(run, index):
    text = "torch==2.8.0\ntrainer\nplain==1.0\n"
    checked = run(text, "resolve", "--check", "--strict", "--worker", "cpu")
    assert (checked.status, checked.out) == (0, run(text, "resolve", "--worker", "cpu").out)
    assert index.downloads == []


def test_a_gone_wheel_with_a_hash_is_not_refused_as_an_install_may_find_it(run):
    result = run(f"torch==2.8.0\nacme @ file:///gone/acme-1.0-py3-none-any.whl#sha256={'0' * 64}\n")
    assert (result.status, "are not asked: acme" in result.err) == (0, True)


def test_every_line_that_cannot_install_is_named(run, index):
    index.add("/simple/windows_only-1.0-py3-none-win_amd64.whl")
    index.add("/simple/orphan-1.0-py3-none-any.whl", ["vanished"])
    bad = ["typo", "plain==9", "windows-only", "orphan", "mine @ file:///no/such/folder"]
    result = run(
        "\n".join(["torch==2.8.0", *bad, "trainer", "filelock", "numpy"]),
        "resolve",
        "--check",
        "--worker",
        "cpu",
        "--json",
    )
    error = result.json["error"]
    assert (result.status, error["causes"]) == (1, ["line"])
    named = [line.strip().partition(" (requirements.txt:")[0] for line in error["message"].splitlines()[1:]]
    assert sorted(named) == sorted(bad)


def test_the_check_is_for_the_worker_and_not_for_this_machine(run, index):
    index.add("/simple/decord-1.0-cp311-cp311-macosx_14_0_arm64.whl")
    workers = run("decord", "matrix", "--check", "--fleet", "mac,cpu", "--json").json["workers"]
    assert (workers["mac"]["verdict"], workers["cpu"]["verdict"]) == ("runs", "refused")


def test_an_sdist_is_neither_built_nor_refused(run, index, tmp_path):
    for name in ("listed", "deep"):
        add_sdist(index, name, tmp_path / "built")
    index.add("/simple/user-1.0-py3-none-any.whl", ["deep>=0.5,<2"])
    result = run("torch==2.8.0\nlisted==1.0\nuser")
    assert result.status == 0
    assert "not checked, as they have only an sdist for this worker: deep, listed" in result.err
    assert not (tmp_path / "built").exists()


def test_no_host_is_asked_that_only_the_file_names(run, tmp_path):
    with Index() as private:
        (tmp_path / "pyproject.toml").write_text(f'[tool.uv]\nindex = [{{ url = "{private.pypi_url}" }}]')
        url = private.add("/simple/direct-1.0-py3-none-any.whl")
        result = run(f"--extra-index-url {private.pypi_url}\ntorch==2.8.0\nacme==1.0\ndirect @ {url}")
        assert (result.status, private.requests) == (0, [])
    assert "not checked, as their own sources are not asked: direct, acme==1.0" in result.err


def test_the_installers_extra_index_is_asked(run, monkeypatch):
    with Index() as private:
        private.add("/simple/acme-1.0-py3-none-any.whl")
        assert run("acme==1.0").status == 1
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", private.pypi_url)
        assert run("acme==1.0").status == 0


def test_a_conflict_that_the_record_had_is_a_warning(run, index):
    index.add("/simple/picky-1.0-py3-none-any.whl", ["plain>=2"])
    result = run("torch==2.8.0\npicky==1.0\nplain==1.0")
    assert result.status == 0
    assert "warning: uv and pip's current resolver refuse this list" in result.err
    assert "plain>=2" in result.err


@pytest.mark.parametrize(
    ("text", "torch"), [("trainer", "2.8.0"), ("server", "2.4.0"), ("torch>=2\nserver", "2.4.0")]
)
def test_an_unlisted_or_open_torch_is_settled(run, index, text, torch):
    index.add("/simple/server-1.0-py3-none-any.whl", ["torch==2.4.0", "torchvision"])
    result = run(text)
    assert f"/cpu/torch-{torch}%2Bcpu" in result.out
    assert ("/cpu/torchvision-0.19.0" in result.out) == ("server" in text)


def test_a_package_whose_torch_cannot_run_is_refused(run, index):
    index.add("/simple/server-1.0-py3-none-any.whl", ["torch==2.4.0"])
    result = run("server", "resolve", "--check", "--worker", "rtx5090")
    assert result.status == 1
    assert "server (requirements.txt:1)" in result.err
    assert "torch==2.4.0" in result.err


def test_an_outage_is_no_refusal(run, index, monkeypatch):
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    index.intercept = lambda handler: handler.path.startswith("/simple") and handler.reply(500)
    result = run("plain")
    assert result.status == 3
    assert "cannot be checked" in result.err
    assert run("plain", "resolve", "--check", "--offline").status == 2


def test_matrix_checks_unless_it_may_not_or_cannot(run, index):
    def verdicts(text, *arguments):
        matrix = json.loads(run(text, "matrix", "--fleet", "cpu,tpu-v5e", "--json", *arguments).out)
        return [matrix["runs"], *(each["verdict"] for each in matrix["workers"].values())]

    assert verdicts("plain", "--no-check") == verdicts("plain", "--offline") == [True, "unknown", "unknown"]
    assert verdicts("plain") == [True, "runs", "runs"]
    assert verdicts("plian") == [False, "refused", "refused"]
    assert verdicts("plain", "--check") == [True, "runs", "runs"]
    assert verdicts("torch==2.8.0\ncupy-cuda12x", "--no-check") == [True, "degraded", "degraded"]
    assert "0 of 2; 2 unknown" in run("trainer", "matrix", "--fleet", "cpu,t4", "--no-check").out
    index.intercept = lambda handler: handler.path.startswith("/simple") and handler.reply(503)
    assert verdicts("numpy") == [True, "unknown", "unknown"]


def test_a_compiled_package_without_a_wheel_must_have_a_source(run, index, tmp_path):
    add_sdist(index, "torch_scatter", tmp_path / "built")
    assert "built from source: torch-scatter" in run("torch==2.8.0\ntorch-scatter==1.0").err
    result = run("torch==2.8.0\ntorch-scatter==9.9")
    assert result.status == 1
    assert "torch-scatter==9.9 (requirements.txt:2)" in result.err
    assert not (tmp_path / "built").exists()


@pytest.mark.parametrize("text", ["torch==2.8.0", "torch", "trainer"])
def test_what_we_pin_on_the_installers_index_must_be_there(run, index, text):
    on_a_tpu = (text, "resolve", "--check", "--worker", "tpu-v5e")
    publish_xla(index)
    index.max_age = 0
    assert run(*on_a_tpu).status == 0
    index.files = {path: body for path, body in index.files.items() if "libtpu" not in path}
    result = run(*on_a_tpu)
    assert result.status == 1
    assert "libtpu==0.0.17: Because" in result.err


def test_what_a_pin_of_ours_needs_must_be_there_too(run, index):
    publish_xla(index)
    index.files = {path: body for path, body in index.files.items() if "absl" not in path}
    result = run("torch==2.8.0", "resolve", "--check", "--worker", "tpu-v5e")
    assert result.status == 1
    assert "torch-xla==2.8.1: Because absl-py" in result.err


def test_an_sdist_outside_the_listed_range_is_no_excuse(run, index, tmp_path):
    add_sdist(index, "old", tmp_path / "built")
    assert run("old~=8.2").status == 1
    assert run("old~=1.0").status == 0
