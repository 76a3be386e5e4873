"""What programs may rely on. It only ever grows, and docs/reference.md and docs/settings.md list it."""

import argparse
import inspect
import json
import re
from pathlib import Path

import pytest

import agent_torch
from agent_torch.cli.main import COMMANDS, build_parser, main
from agent_torch.fleet.verdicts import Verdict
from agent_torch.model.choice import Cause, Source
from agent_torch.model.findings import Code, Level
from agent_torch.settings.values import KEYS
from tests.fleet.conftest import Site

DOCS = Path(__file__).parent.parent / "docs"
LOOKUP = "--index-url --offline --config"
CHOOSING = f"{LOOKUP} --strict"
TASKS = "--task --project --queue"
FLAGS = {
    "resolve": f"{CHOOSING} --task -o --output --worker --backend --nearest --as-of --check --explain "
    "--steer --json",
    "detect": "--python --json",
    "install": f"{CHOOSING} --task --python --worker --backend --nearest --as-of --explain --json",
    "xla install": f"{CHOOSING} --python --worker --backend --json",
    "doctor": "--python --config --json",
    "report": f"{LOOKUP} --python",
    "status": "--config --check --json",
    "matrix": f"{CHOOSING} {TASKS} --fleet --nearest --as-of --check --no-check --json",
    "enqueue": f"{LOOKUP} --queue --fleet --check --no-check --json",
    "mirror": f"{CHOOSING} {TASKS} --fleet --dest --dry-run --nearest --as-of",
    "table build": "-o --output --index-url --config",
    "table show": "--config --json",
}
SETTINGS = (
    "enabled worker backend index_url storage_url find_links table cache_dir timeout wheel_cache_gb offline "
    "nearest strict fail_on xla xla_device verify extensions_url extension_indexes mend mode on_refusal "
    "degrade_after as_of python python_url pod_package"
)
SIGNATURES = {
    "resolve": "(requirements, *, worker=None, **settings)",
    "detect": "(python=None)",
    "matrix": "(requirements=None, *, task=None, fleet='server', check=True, config=None, **settings)",
    "enqueue": "(task, queues, *, fleet='server', check=True, config=None, **settings)",
}
WORDS = {
    Code: "assumed-support cache-unusable check-failed conflict date-moved foreign-build idle-accelerator "
    "import-failed index-fallback limited-support line-mended line-unchecked package-dropped pin-not-kept "
    "plugin-absent python-moved runtime-skipped source-build version-moved",
    Level: "warning note",
    Cause: "accelerator platform python glibc macos driver kernels unknown companion xla setting missing "
    "preference",
    Source: "wheel pypi page own installed build",
    Verdict: "runs degraded unknown refused",
}


def flags_of(parser, command=""):
    nested = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    if not nested:
        return {
            command: {flag for action in parser._actions for flag in action.option_strings} - {"-h", "--help"}
        }
    return {
        name: flags
        for word, child in nested[0].choices.items()
        for name, flags in flags_of(child, f"{command} {word}".strip()).items()
    }


@pytest.fixture
def printed(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AGENT_TORCH_OFFLINE", "true")
    Path("in.txt").write_text("torch==2.8.0\n")
    Path("fleet.conf").write_text("queues { gpu: h100 }\n")

    def run(command):
        main([*command.split(), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def test_the_python_names():
    errors = {"NoBuildError": 1, "CheckError": 1, "InputError": 2, "InstallError": 3}
    assert set(agent_torch.__all__) == {*SIGNATURES, "Worker", "Plan", "Matrix", "AgentTorchError", *errors}
    assert {name: getattr(agent_torch, name).exit_status for name in errors} == errors
    assert all(issubclass(getattr(agent_torch, name), agent_torch.AgentTorchError) for name in errors)
    assert not hasattr(agent_torch, "rewrite")


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_python_arguments(name):
    parameters = inspect.signature(getattr(agent_torch, name)).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters]
    assert str(inspect.Signature(bare)) == SIGNATURES[name]


@pytest.mark.parametrize("kind", WORDS, ids=lambda kind: kind.__name__)
def test_the_words_that_programs_go_by(kind):
    assert {word.value for word in kind} == set(WORDS[kind].split())


def test_the_reference_has_every_name_and_word():
    names = [*agent_torch.__all__, *" ".join(WORDS.values()).split()]
    assert [name for name in names if f"`{name}" not in (DOCS / "reference.md").read_text()] == []


def test_a_program_may_describe_the_worker_and_give_a_path(tmp_path):
    (tmp_path / "in.txt").write_text("torch==2.8.0\n", encoding="utf-16")
    worker = agent_torch.Worker(
        os="linux",
        arch="x86_64",
        python="3.12",
        glibc="2.35",
        accelerator="cuda",
        driver="570.86",
        devices=("sm_86",),
    )
    plan = agent_torch.resolve(tmp_path / "in.txt", worker=worker, offline=True)
    assert "torch-2.8.0%2Bcu128-cp312" in plan.text
    assert (plan.worker.devices, plan.warnings) == (("8.6",), ())


def test_a_misspelt_keyword_is_an_error_that_suggests_the_setting():
    with pytest.raises(agent_torch.InputError, match="offline"):
        agent_torch.resolve("tqdm", worker="cpu", ofline=True)


def test_the_flags():
    assert flags_of(build_parser(list(COMMANDS))) == {
        name: set(flags.split()) for name, flags in FLAGS.items()
    }


def test_the_reference_has_every_flag():
    rows = re.findall(
        r"^\| `([a-z ]+?)(?: \[?[A-Z]\S*)?` \| (`--.*) \|$", (DOCS / "reference.md").read_text(), re.M
    )
    documented = {name: set(flags.replace("`", "").split()) for name, flags in rows}
    assert documented == {name: set(flags.split()) - {"-o"} for name, flags in FLAGS.items()}


def test_the_settings():
    assert set(KEYS) == set(SETTINGS.split())


def test_the_manual_has_every_setting():
    table = (DOCS / "settings.md").read_text().partition("## Keys")[2].partition("\n\n| Kind")[0]
    assert set(re.findall(r"^\| `(\w+)`", table, re.M)) == set(SETTINGS.split())


@pytest.mark.parametrize(
    ("line", "flags", "status"),
    [
        ("torch==2.8.0", "", 0),
        ("torch==2.4.7", "", 1),
        ("pytorch==2.8.0", "--strict", 1),
        ("torch=2.8", "", 2),
    ],
)
def test_the_exit_statuses_and_that_a_failure_leaves_the_output_alone(tmp_path, capsys, line, flags, status):
    source, output = tmp_path / "in.txt", tmp_path / "out.txt"
    source.write_text(line)
    output.write_text("before")
    assert (
        main(["resolve", str(source), "-o", str(output), "--worker", "cpu", "--offline", *flags.split()])
        == status
    )
    assert (output.read_text() == "before") == bool(status)
    assert capsys.readouterr().out == ""


def test_the_plans_json(printed):
    plan = printed("resolve in.txt --worker h100 --offline")
    keys = "format worker backend xla_device packages changes rejected warnings notes findings requirements"
    assert (set(plan), plan["format"]) == (set(keys.split()), 1)
    assert set(plan["packages"][0]) == {"name", "version", "source", "url", "sha256", "added"}
    assert set(plan["changes"][0]) == {"action", "name", "location", "before", "after", "reason"}
    assert set(plan["rejected"][0]) == {"build", "cause", "reason"}
    assert all(f"| `{key}` |" in (DOCS / "reference.md").read_text() for key in plan)


def test_a_changed_line_of_options_has_no_name():
    index = "--extra-index-url https://download.pytorch.org/whl/cu121"
    changes = agent_torch.resolve(f"{index}\ntorch==2.4.0", worker="cpu", offline=True).to_json()["changes"]
    assert [change["name"] for change in changes] == [None, "torch"]


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("status", "active reason hint hooks_off version agent python config settings"),
        ("table show", "path date projects"),
        ("doctor", "ok worker findings"),
        ("matrix in.txt --fleet fleet.conf --offline", "runs verdict workers queues newest"),
        ("status --check", "active reason hint hooks_off version agent python config settings checks"),
        ("resolve in.txt --worker v100 --backend cu102 --offline", "error"),
    ],
)
def test_the_other_json(printed, command, keys):
    result = printed(command)
    assert (set(result), result["format"]) == ({"format", *keys.split()}, 1)


def test_the_json_of_a_tasks_queue_and_of_an_audit(printed, tmp_path):
    with Site(tmp_path) as site:
        site.configure()
        site.add_worker("one", "rtx5090", "gpu")
        placed = printed(f"enqueue {site.add_task('torch==2.6.0+cpu').id} --queue gpu")
        refused = printed(f"enqueue {site.add_task('torch==2.6.0').id} --queue gpu")
        audit = printed("matrix --queue gpu")
    matrix = placed["matrix"]
    worker = matrix["workers"]["one"]
    objects = {
        "format task queue verdict matrix": placed,
        "format error": refused,
        "message hints causes": refused["error"],
        "format runs groups": audit,
        "tasks verdict workers queues causes error": audit["groups"][0],
        "runs verdict remarks worker backend xla_device packages warnings notes findings error": worker,
        "code level message": worker["findings"][0],
        "runs verdict workers undescribed": matrix["queues"]["gpu"],
        "torch pins warnings": matrix["newest"],
        "check ok message hint": printed("status --check")["checks"][0],
    }
    assert [set(each) for each in objects.values()] == [set(keys.split()) for keys in objects]


def test_what_detect_prints_describes_the_same_worker(printed):
    description = printed("detect")
    assert set(description) >= {"format", "os", "arch", "python", "accelerator", "devices", "sources"}
    Path("here.json").write_text(json.dumps(description))
    assert agent_torch.resolve("tqdm", worker="here.json").worker == agent_torch.detect()
