"""Every warning and note has a code, and ``fail_on`` goes by it."""

import json
import re
from pathlib import Path

import pytest

import agent_torch
from agent_torch.cli.main import main
from agent_torch.model.findings import Code
from agent_torch.settings.load import load_settings

CASES = [
    ("pytorch==2.8.0", "cpu", {}, "line-mended", "warning"),
    ("torch==2.5.1", "rtx5090", {"nearest": True}, "version-moved", "warning"),
    ("torch==2.5.1+cpu", "rtx5090", {}, "idle-accelerator", "warning"),
    ("torch==2.2.2\nnumpy==2.1.0", "cpu", {}, "conflict", "warning"),
    ("torch==2.8.0+cu128\nnatten", "cpu", {}, "foreign-build", "warning"),
    ("torch==2.12.0\nflash-attn==2.8.3", "h100", {}, "source-build", "note"),
    ("torch==2.6.0+cu118\nnvidia-cudnn-cu11==8.5.0.96  # via speech", "t4", {}, "package-dropped", "warning"),
    ("torch==2.7.0", "intel-max", {}, "limited-support", "note"),
    ("torch==2.8.0\nsix @ file:///no/such/six", "cpu", {}, "line-unchecked", "note"),
]


@pytest.mark.parametrize(("text", "worker", "settings", "code", "level"), CASES)
def test_a_finding_has_its_code_and_fail_on_fails_on_that_code_alone(text, worker, settings, code, level):
    def resolve(fail_on):
        return agent_torch.resolve(text, worker=worker, offline=True, fail_on=fail_on, **settings)

    plan = resolve(["check-failed", "pin-not-kept"]).to_json()
    messages = [
        each["message"] for each in plan["findings"] if (each["code"], each["level"]) == (code, level)
    ]
    assert messages and set(messages) <= set(plan[f"{level}s"])
    assert len(plan["findings"]) == len(plan["warnings"]) + len(plan["notes"])
    with pytest.raises(agent_torch.CheckError, match=code):
        resolve([code])


def test_fail_on_takes_a_variables_spellings_and_names_the_codes_for_a_wrong_one(monkeypatch):
    monkeypatch.setenv("AGENT_TORCH_FAIL_ON", "Version_Moved, conflict")
    assert load_settings().fail_on == ("conflict", "version-moved")
    monkeypatch.setenv("AGENT_TORCH_FAIL_ON", "idle")
    with pytest.raises(agent_torch.InputError, match=r"AGENT_TORCH_FAIL_ON.*idle-accelerator"):
        load_settings()


def test_the_reference_lists_exactly_the_codes():
    section = (Path(__file__).parents[1] / "docs" / "reference.md").read_text().partition("### Findings")[2]
    assert re.findall(r"^\| `([a-z-]+)` \|", section.partition("\n#")[0], re.M) == list(Code)


def test_a_refusal_is_json_too(tmp_path, capsys):
    (tmp_path / "in.txt").write_text("torch==2.5.1\n")
    assert main(["resolve", str(tmp_path / "in.txt"), "--worker", "rtx5090", "--offline", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["format"], set(result["error"])) == (1, {"message", "hints", "causes"})
    assert "kernels" in result["error"]["causes"]
    assert "torch==2.7.0" in result["error"]["hints"][0]
