"""Compiled packages' wheels: from their publishers' pages, from other people's indexes, and in a mirror."""

import json
from urllib.parse import quote

import pytest

import agent_torch
from agent_torch.cli.main import main
from agent_torch.model.labels import Label, label_in
from tests.requirements.helpers import build, installs, warned
from tests.support.builds import TAG, publish_extension
from tests.support.index import Index

SCATTER = "torch==2.4.0\ntorch_scatter==2.1.2\n"


@pytest.fixture
def settings(index):
    for backend in ("cpu", "cu121", "cu124"):
        index.add(f"/whl/{backend}/torch-2.4.0+{backend}-{TAG}.whl")
    return {"index_url": index.url, "storage_url": index.storage_url, "extensions_url": index.extensions_url}


def publish_scatter(index, backend):
    page = f"/ext/data.pyg.org/whl/torch-2.4.0+{backend}"
    return publish_extension(
        index, f"{page}.html", f"{page}/torch_scatter-2.1.2+pt24{backend}-cp311-cp311-linux_x86_64.whl"
    )


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("cu12torch2.8cxx11abiTRUE", Label((2, 8), "cuda", (12,), True)),
        ("cu118torch2.1cxx11abiFALSE", Label((2, 1), "cuda", (11, 8), False)),
        ("cu.12.8.torch.2.11", Label((2, 11), "cuda", (12, 8))),
        ("pt212cu130", Label((2, 12), "cuda", (13, 0))),
        ("pt24cpu", Label((2, 4), "cpu")),
        ("torch2110cu130", Label((2, 11), "cuda", (13, 0))),
        ("cu130.torch29", Label((2, 9), "cuda", (13, 0))),
        ("torch-2.4.0%2Bcu124.html", Label((2, 4), "cuda", (12, 4))),
        ("acme1", Label()),
    ],
)
def test_each_publishers_label_is_read(text, label):
    assert label_in(text) == label


def test_the_build_that_has_a_wheel_wins(index, settings):
    url = publish_scatter(index, "cu121")
    plan = agent_torch.resolve(SCATTER, worker="a100", **settings)
    assert build(plan) == "2.4.0 cu121"
    assert installs(plan)["torch-scatter"] == f"torch-scatter @ {url}"
    assert not plan.warnings


@pytest.mark.parametrize("recorded", ["cu121", "cu124"])
@pytest.mark.parametrize(
    "line",
    ["torch_scatter==2.1.2+pt24{}", "torch_scatter\n-f https://data.pyg.org/whl/torch-2.4.0+{}.html"],
    ids=["suffix", "page"],
)
def test_another_line_tells_the_recorded_build(index, settings, line, recorded):
    for backend in ("cu121", "cu124"):
        publish_scatter(index, backend)
    plan = agent_torch.resolve(f"torch==2.4.0\n{line.format(recorded)}\n", worker="a100", **settings)
    assert build(plan) == f"2.4.0 {recorded}"
    assert f"pt24{recorded}" in installs(plan)["torch-scatter"]


def test_a_publishers_outage_is_reported_and_the_table_stands_in(index, settings):
    url = publish_scatter(index, "cu124")
    index.intercept = lambda handler: (
        handler.path.endswith(".html") and "/ext/" in handler.path and handler.reply(500)
    )
    plan = agent_torch.resolve(SCATTER, worker="a100", **settings)
    assert url in installs(plan)["torch-scatter"]
    assert warned(plan, "cannot read torch-scatter's pages", "the table of known wheels")


def test_a_table_row_that_the_mirror_lacks_is_never_written(settings):
    plan = agent_torch.resolve(SCATTER, worker="a100", **settings)
    assert [each["source"] for each in plan.to_json()["packages"]] == ["wheel", "build"]


def test_other_peoples_builds_are_used_only_where_the_settings_name_their_index(settings):
    text = "torch==2.4.0\nflash-attn==2.8.3\n"
    with Index() as others:
        names = [f"flash_attn-2.8.3+cu.12.4.torch.2.{minor}-{TAG}.whl" for minor in (4, 5)]
        files = [
            {"filename": name, "url": f"/files/{quote(name)}", "hashes": {"sha256": "a" * 64}}
            for name in names
        ]
        page = json.dumps({"meta": {"api-version": "1.0"}, "name": "flash-attn", "files": files}).encode()
        others.intercept = lambda handler: handler.reply(
            200, page, {"Content-Type": "application/vnd.pypi.simple.v1+json"}
        )
        assert (
            installs(agent_torch.resolve(text, worker="a100", **settings))["flash-attn"]
            == "flash-attn==2.8.3"
        )
        assert others.requests == []
        plan = agent_torch.resolve(text, worker="a100", extension_indexes=[others.pypi_url], **settings)
    assert (
        installs(plan)["flash-attn"]
        == f"flash-attn @ {others.origin}/files/{quote(names[0])}#sha256={'a' * 64}"
    )


def test_a_mirror_keeps_apart_the_wheels_that_share_a_file_name(index, settings, tmp_path, monkeypatch):
    """Only its folder tells an mmcv wheel's build."""
    for backend in ("cpu", "cu121"):
        folder = f"/ext/download.openmmlab.com/mmcv/dist/{backend}/torch2.4.0"
        publish_extension(index, f"{folder}/index.html", f"{folder}/mmcv-2.2.0-{TAG}.whl", {"for": backend})
    for key, value in settings.items():
        monkeypatch.setenv(f"AGENT_TORCH_{key.upper()}", value)
    record, mirror = tmp_path / "requirements.txt", tmp_path / "mirror"
    record.write_text("torch==2.4.0\nmmcv==2.2.0\n")
    assert main(["mirror", str(record), "--fleet", "cpu,a100", "--dest", str(mirror)]) == 0
    assert len({path.read_bytes() for path in mirror.rglob("mmcv-*.whl")}) == 2

    mirrored = {"index_url": (mirror / "whl").as_uri(), "extensions_url": (mirror / "extensions").as_uri()}
    for worker, backend in {"cpu": "cpu", "a100": "cu121"}.items():
        line = installs(agent_torch.resolve(record, worker=worker, **mirrored))["mmcv"]
        assert line.startswith(
            f"mmcv @ {mirror.as_uri()}/extensions/download.openmmlab.com/mmcv/dist/{backend}/"
        )
