"""The rules of docs/architecture.md, checked against the source."""

import ast
from pathlib import Path

import pytest

import agent_torch

ROOT = Path(agent_torch.__file__).parent
MODULES = sorted(ROOT.rglob("*.py"))
LAYERS = (
    ("model", "inputs"),
    ("net", "environment", "settings", "choice", "compat"),
    ("index", "downloads", "worker", "server", "requirements"),
    ("sources", "context"),
    ("pipeline",),
    ("fleet", "install", "doctor", "api"),
    ("plugin",),
    ("cli",),
    ("__init__", "__main__"),
)
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def part_of(module):
    return module.relative_to(ROOT).with_suffix("").parts[0]


def imports_of(module):
    for node in ast.walk(ast.parse(module.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers_of(*packages):
    return {
        part_of(module)
        for module in MODULES
        if any(name.split(".")[0] in packages for name in imports_of(module))
    }


def test_imports_run_one_way():
    upward = [
        f"{module.relative_to(ROOT)} imports {name}"
        for module in MODULES
        for name in imports_of(module)
        if name.startswith("agent_torch.") and name != "agent_torch.__version__"
        if LEVELS[name.split(".")[1]] > LEVELS[part_of(module)]
    ]
    assert upward == []


def test_only_the_plugin_imports_the_agent():
    assert importers_of("clearml_agent") <= {"plugin"}


@pytest.mark.parametrize("part", ["choice", "requirements", "model"])
def test_the_core_neither_fetches_nor_runs_programs(part):
    assert part not in importers_of("requests", "socket", "http", "subprocess", "ctypes")


def test_no_module_has_outgrown_one_job():
    lengths = {module: module.read_text(encoding="utf-8").count("\n") for module in MODULES}
    assert {name: length for name, length in lengths.items() if length > 400} == {}
