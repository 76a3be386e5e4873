import json

import pytest

from agent_torch.cli.main import main
from agent_torch.facts import SHIPPED_TABLE
from agent_torch.facts.stack import FAMILY, TRITONS
from agent_torch.index.table import Table, table_text
from agent_torch.model.errors import InputError
from tests.index.samples import (
    CPU,
    CUDA,
    DIGEST,
    TABLE,
    TABLE_CPU,
    TABLE_CUDA,
    TABLE_XLA,
    TAGS,
    TODAY,
    pages,
    paths,
    wheels_of,
    whole,
)


@pytest.fixture
def build(index, monkeypatch, tmp_path):
    monkeypatch.setenv("AGENT_TORCH_STORAGE_URL", index.storage_url)
    monkeypatch.setenv("HOME", str(tmp_path))
    return lambda output, *more, url=index.url: main(
        ["table", "build", "-o", str(output), "--index-url", url, *more]
    )


def test_the_shipped_table_is_as_the_command_writes_it():
    table = Table()
    rows = {project: table.rows(project) for project in table.projects}
    assert table_text(rows, table.date) == SHIPPED_TABLE.read_text()


def test_every_shipped_row_is_a_stable_wheel_of_its_project(catalog):
    table, found = Table(), catalog(table=None)
    assert {*FAMILY, *TRITONS, "torch-xla"} <= set(table.projects)
    for project in table.projects:
        wheels = wheels_of(found.table(project))
        assert len(wheels) == len(table.rows(project))
        assert {wheel.name for wheel in wheels} == {project}
        assert project == "libtpu-nightly" or not any(wheel.version.is_prerelease for wheel in wheels)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_reads_the_same_after_an_editor_has_had_it(tmp_path, encoding):
    edited = TABLE.replace("[torch]", " [Torch]  # ours").replace(DIGEST, f"\t{DIGEST.upper()} ")
    (tmp_path / "clean").write_text(TABLE)
    (tmp_path / "edited").write_bytes(edited.replace("%2B", "+").replace("\n", "\r\n").encode(encoding))
    assert Table(tmp_path / "edited").releases("torch") == Table(tmp_path / "clean").releases("torch")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("torch==2.4.0\n", "is not a wheel table"),
        (TABLE.replace(str(TODAY), "soon"), "is not a wheel table"),
        (TABLE.replace("format = 1", "format = 2"), "format 2, which is newer"),
        (TABLE.replace(DIGEST, DIGEST[:20]), "bad:5: expected a wheel's path"),
        (TABLE.replace("cu121/torch-", "cu121/../../torch-"), "bad:6: expected"),
        (TABLE.replace("cu121/torch-", "${HOME}/torch-"), "bad:6: expected"),
    ],
    ids=range(6),
)
def test_a_bad_table_is_a_clear_error(tmp_path, text, message):
    (tmp_path / "bad").write_text(text)
    with pytest.raises(InputError, match=message):
        Table(tmp_path / "bad").rows("torch")


def test_an_old_table_says_so_but_does_not_fail_offline_builds(index, catalog, tmp_path):
    (tmp_path / "table.txt").write_text(TABLE.replace(str(TODAY), "2020-01-01"))
    assert "of 2020-01-01, which is over a year old" in catalog().lookup(["torch"]).warnings["torch"]
    offline = catalog(offline=True).lookup(["torch"])
    assert "over a year old" in offline.notes[0].message
    assert not offline.warnings


def test_build_merges_stable_wheels_into_the_rows_that_are_there(site, catalog, build, tmp_path):
    site.add(f"/whl/cpu/torch-2.6.0.dev20240914+cpu-{TAGS}")
    live = wheels_of(catalog().lookup(["torch"]).listings["torch"])[1:]
    assert build(tmp_path / "table.txt") == 0
    merged = catalog().table("torch")
    assert paths(merged, site.url) == [CPU, CUDA, TABLE_CPU, TABLE_CUDA]
    assert [wheel.sha256 for wheel in wheels_of(merged)] == [live[0].sha256, live[1].sha256, DIGEST, None]
    assert paths(catalog().table("torch-xla"), site.storage_url) == [TABLE_XLA]
    assert Table(tmp_path / "table.txt").date >= TODAY


def test_build_reads_the_index_and_not_the_cache_and_reports_a_changed_hash(site, build, tmp_path, capsys):
    build(tmp_path / "new")
    before = Table(tmp_path / "new").rows("torch")
    site.add(f"/whl/{CPU}", ["rebuilt"])
    build(tmp_path / "new")
    assert len(before.items() - Table(tmp_path / "new").rows("torch").items()) == 1
    assert "3 wheels, 0 new, 1 with another hash" in capsys.readouterr().err


def test_build_reads_a_mirror_without_root_pages(site, build, tmp_path):
    site.intercept = lambda handler: handler.path.count("/") < 4 and handler.reply(404)
    assert build(tmp_path / "new") == 0
    assert len(Table(tmp_path / "new").rows("torch")) == 2


def test_build_keeps_the_whole_url_of_a_file_outside_the_index(index, catalog, build, tmp_path):
    index.intercept = pages({"/simple/torch/": whole(f"/+f/3a5/{CPU}")})
    build(tmp_path / "new", url=index.pypi_url.replace("://", "://me:secret@"))
    assert paths(catalog(table=str(tmp_path / "new")).table("torch"), index.origin) == [f"+f/3a5/{CPU}"]


@pytest.mark.parametrize("failing", ["/", "/torchvision/"])
def test_a_failed_build_leaves_the_table_as_it_was(site, build, tmp_path, capsys, failing):
    site.intercept = lambda handler: handler.path.endswith(failing) and handler.reply(503)
    (tmp_path / "old").write_text(TABLE)
    assert build(tmp_path / "old") == 3
    assert "HTTP 503" in capsys.readouterr().err
    assert (tmp_path / "old").read_text() == TABLE


def test_build_blames_offline_and_not_the_index(site, build, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AGENT_TORCH_OFFLINE", "true")
    assert build(tmp_path / "new") == 2
    assert "AGENT_TORCH_OFFLINE=false" in capsys.readouterr().err


def test_build_does_not_overwrite_another_kind_of_file(site, build, tmp_path):
    (tmp_path / "requirements.txt").write_text("torch\n")
    assert build(tmp_path / "requirements.txt") == 2
    assert (tmp_path / "requirements.txt").read_text() == "torch\n"


def test_show_gives_the_date_and_the_coverage(tmp_path, capsys):
    (tmp_path / "table").write_text(TABLE)
    main(["table", "show", str(tmp_path / "table")])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {f"date: {TODAY}", "torch 2 1 2.3.0 to 2.3.0", "torch's back ends: cpu cu121"} <= set(lines)
    main(["table", "show", "--json", str(tmp_path / "table")])
    assert json.loads(capsys.readouterr().out)["projects"]["torchvision"]["hashed"] == 1
