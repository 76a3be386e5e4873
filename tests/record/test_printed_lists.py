"""What pip, uv, conda and micromamba print as a list of packages, and what people paste around it."""

import json
import subprocess
import sys

import pytest
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from agent_torch import InputError
from agent_torch.plan import pipeline
from agent_torch.record.formats import read_document, read_file, read_record
from tests.requirements.helpers import CATALOG, OFFLINE, code, rewrite, warned, worker

CHANNEL = "https://conda.example/conda-forge/linux-64"
ROWS = [("numpy", "1.26.4", "py311h64a7726_0"), ("pytorch", "2.5.1", "cpu_py311h1_0"), ("xz", "5.2", "h1_0")]
MICROMAMBA = 'List of packages in environment: "/opt/env"\n\n'
SPECS = [f"{name}={version}={build}" for name, version, build in ROWS]
JSON_ROWS = [
    {"base_url": CHANNEL, "build_number": 0, "build_string": build, "name": name, "version": version}
    for name, version, build in ROWS
]


def rows(form):
    return "".join(form.format(*row) + "\n" for row in ROWS)


LISTS = {
    "freeze": "numpy==1.26.4\ntorch==2.5.1\n",
    "pip list": "Package Version\n------- -------\nnumpy   1.26.4\ntorch   2.5.1\n",
    "pip list -v": "Package Version Location Installer\n--- --- --- ---\n"
    "numpy 1.26.4 /v/lib/site-packages pip\ntorch 2.5.1 C:\\my env\\site-packages uv\n",
    "pip list | grep": "numpy   1.26.4\ntorch   2.5.1\n",
    "old pip list": "numpy (1.26.4)\ntorch (2.5.1)\n",
    "pip's JSON": '[{"name": "numpy", "version": "1.26.4"}, {"name": "torch", "version": "2.5.1"}]\n',
    "conda list, cut": "#\n# Name   Version   Build  Channel\n" + rows("{}  {}  {}  conda-forge"),
    "conda list | grep": rows("{}  {}  {}"),
    "old conda list": "numpy  1.26.4  py36_0\ntorch  2.5.1  <pip>\n",
    "conda list --canonical": rows("conda-forge/linux-64::{}-{}-{}"),
    "conda list --json": json.dumps(JSON_ROWS, indent=2) + "\n",
    "micromamba list": f"{MICROMAMBA}  Name  Version  Build  Channel \n{'─' * 30}\n"
    + rows("  {} {} {} pkgs/main"),
    "micromamba list --explicit": MICROMAMBA + rows(CHANNEL + "/{}-{}-{}.conda#0a1b"),
    "micromamba list --json": json.dumps({"log_history": [], "packages": JSON_ROWS}) + "\n",
    "indented environment": "    name: a\n    dependencies:\n" + rows("      - {}={}={}"),
    "JSON environment": json.dumps({"name": "a", "dependencies": SPECS}, indent="\t") + "\n",
}
BEFORE = """\
```console
(base) me@host:~/repo$ conda activate train
(train) PS C:\\repo> python -m pip freeze
$ uv pip list
!pip freeze
DEPRECATION: Loading egg at /opt/a.egg is deprecated. pip 24.3 will enforce this behaviour change.
WARNING: Ignoring invalid distribution -orch (/opt/lib/site-packages)
Using Python 3.11.7 environment at: .venv
"""
AFTER = """
[notice] A new release of pip is available: 23.2.1 -> 24.0
[notice] To update, run: pip install --upgrade pip
Note: you may need to restart the kernel to use updated packages.
[me@host repo]$
```
"""


def plan_of(text):
    return pipeline.rewrite(read_record(text), worker("cpu"), OFFLINE, CATALOG)


@pytest.mark.parametrize("pasted", [False, True])
@pytest.mark.parametrize("form", LISTS)
def test_each_list_gives_what_a_clean_freeze_does(form, pasted):
    plan = plan_of(BEFORE + LISTS[form] + AFTER if pasted else LISTS[form])
    assert code(plan.text) == code(plan_of(LISTS["freeze"]).text)
    assert plan.warnings == ()


@pytest.mark.parametrize("form", LISTS)
def test_colours_and_a_web_pages_spaces_change_nothing(form):
    coloured = "".join(f"\x1b[1m{line}\x1b[0m\n" for line in (BEFORE + LISTS[form]).splitlines())
    assert code(plan_of(coloured.replace(" ", "\xa0")).text) == code(plan_of(LISTS["freeze"]).text)


def test_a_name_in_json_does_not_become_an_option():
    with pytest.raises(InputError, match="number 1 lacks a valid name"):
        read_record('[{"name": "--index-url https://other.test/", "version": "1"}]')


@pytest.mark.parametrize("tool", [[sys.executable, "-m", "pip"], [find_uv_bin(), "pip"]], ids=["pip", "uv"])
def test_the_real_tools_table_and_json_agree_with_their_freeze(tool):
    def pins(form):
        own = ["--disable-pip-version-check"] if "-m" in tool else ["--python", sys.executable]
        command = [*tool, "list", "--exclude-editable", f"--format={form}", *own]
        text = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
        )
        lines = read_record(text.stdout).flattened()
        return {canonicalize_name(line.name): line.pin for line in lines if line.name}

    assert pins("columns") == pins("json") == pins("freeze")
    assert "attrs" in pins("columns")


@pytest.mark.parametrize(
    "text",
    [
        "Package Version Editable project location\n--- --- ---\nacme    1.0     /home/me/my acme\n",
        '[{"name": "acme", "version": "1.0", "editable_project_location": "/home/me/my acme"}]',
    ],
)
def test_an_editable_project_does_not_become_its_namesake(text):
    assert code(plan_of(text).text) == ["-e file:///home/me/my%20acme#egg=acme"]


def test_the_pip_lines_of_conda_lock_are_taken():
    text = f"@EXPLICIT\n{CHANNEL}/six-1.16.0-py_0.conda\n# pip tool @ https://files.test/tool.zip#sha256=00\n"
    assert code(plan_of(text).text) == ["six==1.16.0", "tool @ https://files.test/tool.zip#sha256=00"]


def test_condas_warning_of_several_lines_is_left_out():
    warning = (
        "/opt/conda/cli/main_export.py:295: CondaExportWarning: The exported environment is partial.\n"
        "\nDetected packages:\n  - einops==0.8.2\n  warnings.warn(warning, CondaExportWarning)\n"
    )
    assert code(plan_of(f"{warning}dependencies:\n  - six").text) == ["six"]


def test_noise_leaves_an_included_file_too_even_without_mending(tmp_path):
    (tmp_path / "base.txt").write_text("WARNING: old pip\n~umpy==1.26.4\n-illow==9.0\nsix\n")
    plan = rewrite(["-r base.txt"], base=tmp_path, mend=False)
    assert code(plan.text) == ["six"]
    assert len(plan.notes) == 3


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("- torch==2.6.0", "bullets"),
        ("* torch", "bullets"),
        ("-torch==2.6.0", "neither an option nor"),
        ("pip install torch==2.6.0", "a command"),
        ("(venv) $ pip3 install torch", "a command"),
        ('"torch==2.6.0",', "quotes"),
        ("--pre torch", "pip ignores a package"),
        ("--------", "neither an option nor"),
        ("numpy scipy", "a line of its own"),
        ("numpy==1.26 torch==2.6.0", "a line of its own"),
        ("numpy=1.26", "write a version like"),
        ("numpy 1.26", "write a version like"),
        ("numpy; linux", "its marker"),
        ("ERROR: Exception:", "start any other text with #"),
        ("├── torch v2.6.0", "give pip requirements"),
    ],
)
def test_a_line_that_is_no_requirement_is_an_error_that_names_it(line, fix, tmp_path):
    (tmp_path / "list.txt").write_text(f"six\nidna\n{line}\nrich\n", encoding="utf-8")
    with pytest.raises(InputError, match=fix) as error:
        read_file(tmp_path / "list.txt")
    assert f"list.txt:3: cannot read `{line}`" in error.value.message


@pytest.mark.parametrize(
    "line",
    ["pytz==2013b", "a>=1.0.*", "a>=1<2", "a (>=1, <2)", "a==1,", "a==${V}", "--allow-all-external", "pip"],
)
def test_what_some_pip_has_taken_stays(line):
    assert plan_of(line).text == f"{line}\n"


@pytest.mark.parametrize("line", ["numpy=1.26", "--pre rich"])
def test_a_task_is_not_refused_for_a_line_that_its_agent_may_get_through(line):
    document = read_document(f"torch==2.5.1\n{line}\n", of_task=True)
    assert warned(pipeline.rewrite(document, worker("cpu"), OFFLINE, CATALOG), line)


def test_a_task_is_refused_for_a_line_that_no_installer_takes():
    with pytest.raises(InputError, match="a command"):
        read_document("torch==2.5.1\npip install rich\n", of_task=True)


def test_a_project_whose_text_has_a_line_of_yaml_is_still_toml():
    text = '[project]\ndescription = """\ndependencies:\n"""\ndependencies = ["six"]\n'
    assert code(plan_of(text).text) == ["six"]


@pytest.mark.parametrize(
    "anchored", ["{pip: [" + "a, " * 6000 + "]}", "a" * 100_000], ids=["a list", "a string"]
)
def test_aliases_count_against_the_limit(anchored):
    with pytest.raises(InputError, match="aliases written out"):
        read_record(f"dependencies:\n- &p {anchored}\n" + "- *p\n" * 6000)


def test_an_alias_within_the_limit_is_read():
    assert code(plan_of("common: &c [six==1.*]\ndependencies:\n- pip: *c\n").text) == ["six==1.*"]
