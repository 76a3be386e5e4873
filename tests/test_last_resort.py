"""No input gives a traceback, and exit status 1 always means what the reference says."""

import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

import agent_torch
from agent_torch.cli.main import main

RESOLVE = [sys.executable, "-m", "agent_torch", "resolve", "-", "--worker", "cpu", "--offline"]


def test_an_unexpected_error_has_a_status_of_its_own_and_says_where(monkeypatch, capsys):
    def fail(*arguments, **keywords):
        raise ZeroDivisionError("at https://bob:SECRET@host/")

    monkeypatch.setattr("agent_torch.cli.status.emit", fail)
    assert main(["status"]) == 4
    log = capsys.readouterr().err
    assert (
        "this is a bug in agent-torch: ZeroDivisionError: at https://****@host/\n  at cli/status.py:" in log
    )
    assert "Traceback" not in log


def test_a_full_standard_output_is_named():
    with open("/dev/full", "w") as full:
        done = subprocess.run(RESOLVE, input="torch", stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert "error: cannot write to standard output: No space left on device" in done.stderr


def test_a_full_log_stops_nothing():
    with open("/dev/full", "w") as full:
        done = subprocess.run(RESOLVE, input="torch", stdout=subprocess.PIPE, stderr=full, text=True)
    assert (done.returncode, done.stdout[:8]) == (0, "torch @ ")


def test_without_a_temporary_folder_the_hint_names_one(tmp_path, monkeypatch, capsys):
    (tmp_path / "in.txt").write_text("torch\n")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "in.txt"))
    command = [
        "install",
        str(tmp_path / "in.txt"),
        "--python",
        sys.executable,
        "--worker",
        "cpu",
        "--offline",
    ]
    assert main(command) == 2
    assert "hint: set TMPDIR" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [
        {"later": 1},
        {"content": 5},
        {"content": {"projects": []}},
        {"content": {"missing": {"kind": "new"}}},
        {"max_age": None},
    ],
)
def test_a_cached_page_of_another_form_is_no_obstacle(index, change):
    index.add("/whl/cpu/torch-2.4.0+cpu-py3-none-any.whl")
    first = agent_torch.resolve("torch==2.4.0", worker="cpu", index_url=index.url)
    (path,) = Path(os.environ["AGENT_TORCH_CACHE_DIR"]).glob("pages/*-whl-torch-*")
    body = json.dumps({**json.loads(path.read_text().partition("\n")[2]), **change}).encode()
    checksum = zlib.crc32(body, zlib.adler32(f"{index.url}/torch/".encode()))
    path.write_bytes(json.dumps({"format": 1, "crc32": checksum}).encode() + b"\n" + body)
    index.requests.clear()
    assert agent_torch.resolve("torch==2.4.0", worker="cpu", index_url=index.url).text == first.text
    assert (("GET", "/whl/torch/") in index.requests) == ("later" not in change)


@pytest.mark.parametrize(
    "change", [{"size": "x"}, {"source": 1}, {"requires_python": []}, {"metadata_sha256": 1}]
)
def test_a_mirrors_manifest_with_a_value_of_the_wrong_kind_is_named(tmp_path, capsys, change):
    row = {
        "path": "whl/cpu/torch-2.4.0-py3-none-any.whl",
        "sha256": "0" * 64,
        "size": 1,
        "source": "",
        **change,
    }
    (tmp_path / "mirror.json").write_text(json.dumps({"format": 1, "wheels": [row]}))
    (tmp_path / "in.txt").write_text("torch==2.4.0\n")
    (tmp_path / "fleet.conf").write_text("workers { a: cpu }")
    options = ["--fleet", str(tmp_path / "fleet.conf"), "--dest", str(tmp_path), "--offline", "--dry-run"]
    assert main(["mirror", str(tmp_path / "in.txt"), *options]) == 2
    assert "is not a mirror's manifest" in capsys.readouterr().err


@pytest.mark.parametrize("end", ["\f", "\u2028", "\x85", "\x1e"])
def test_a_line_ends_wherever_pip_ends_it(end):
    assert agent_torch.resolve(f"foo{end}torch==2.4.0", worker="cpu", offline=True).text.startswith(
        "foo\ntorch @ "
    )
