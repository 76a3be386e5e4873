"""The rules of docs/architecture.md, checked against the source."""

import ast
import collections
from pathlib import Path

import pytest

import agent_torch

ROOT = Path(agent_torch.__file__).parent
MODULES = sorted(ROOT.rglob("*.py"))
LAYERS = (
    ("model",),
    ("facts", "net", "settings"),
    ("compat", "environment"),
    ("record", "index", "downloads", "worker"),
    ("projects", "server"),
    ("plan", "doctor"),
    ("lock",),
    ("install", "fleet"),
    ("api", "plugin"),
    ("cli",),
    ("__init__", "__main__"),
)
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def part_of(module):
    return module.relative_to(ROOT).with_suffix("").parts[0]


def name_of(module):
    return ".".join(module.relative_to(ROOT.parent).with_suffix("").parts).replace(".__init__", "")


def imports_of(module):
    for node in ast.walk(ast.parse(module.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers_of(*names, among=MODULES):
    """The parts that import one of these modules, or something from one."""
    starts = tuple(f"{name}." for name in names)
    return {
        part_of(each) for each in among if any(f"{name}.".startswith(starts) for name in imports_of(each))
    }


def test_imports_run_one_way():
    upward = [
        f"{module.relative_to(ROOT)} imports {name}"
        for module in MODULES
        for name in imports_of(module)
        if name.startswith("agent_torch.") and name != "agent_torch.__version__"
        if (part := name.split(".")[1]) != part_of(module) and LEVELS[part] >= LEVELS[part_of(module)]
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and for annotations count too."""
    names = set(map(name_of, MODULES)) - {"agent_torch"}
    imported = {
        name_of(module): {name if name in names else name.rpartition(".")[0] for name in imports_of(module)}
        for module in MODULES
    }
    while leaves := {name for name in names if not imported[name] & names}:
        names -= leaves
    assert names == set()


def test_only_the_plugin_imports_the_agent():
    assert importers_of("clearml_agent") <= {"plugin"}


@pytest.mark.parametrize("part", ["model", "facts", "compat", "record", "plan/choice", "plan/lines"])
def test_the_core_neither_fetches_nor_runs_programs(part):
    libraries = ("requests", "socket", "http", "subprocess", "ctypes")
    outside = (*libraries, "agent_torch.net", "agent_torch.environment", "agent_torch.index")
    modules = list((ROOT / part).glob("*.py"))
    assert modules
    assert not importers_of(*outside, among=modules)


def test_only_the_facts_open_the_data_folder():
    assert importers_of("agent_torch.facts.DATA", "agent_torch.facts.read_facts") == {"facts"}


def test_requires_dist_has_one_reader():
    assert importers_of("packaging.requirements") == set()


def test_nothing_after_the_way_in_reads_requirements():
    assert importers_of("agent_torch.record.formats") == {"api", "cli", "plugin"}


def test_no_two_modules_have_one_name():
    """Outside cli/, where a module is named after its command."""
    names = collections.Counter(module.stem for module in MODULES if part_of(module) != "cli")
    assert [name for name, count in names.items() if count > 1] == ["__init__"]


def test_no_module_has_outgrown_one_job():
    lengths = {name_of(module): module.read_text(encoding="utf-8").count("\n") for module in MODULES}
    assert {name: length for name, length in lengths.items() if length > 400} == {}
