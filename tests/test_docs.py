"""The examples in the README and the pages are run, or parsed where they need a server or a device."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agent_torch.cli.main import build_parser
from agent_torch.settings import load_settings
from agent_torch.settings.hocon import read_hocon

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(language, containing=""):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.M | re.S))
        if containing in block
    ]


@pytest.mark.parametrize("block", blocks("console", containing="--offline"))
def test_an_example_prints_and_exits_as_the_page_shows(block, tmp_path):
    """A command that is meant to fail says so in a comment: ``# exits with 1``."""
    for folder in ("examples", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    environ = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
        run = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=tmp_path,
            env=environ,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        # The table will say that it is old one day.
        assert re.sub(r".*note: the static table.*\n", "", run.stdout) == shown
        assert run.returncode == int(command.partition("# exits with ")[2] or 0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_command_line_parses_and_every_link_leads_somewhere(page):
    text = text_of(page)
    lines = re.findall(r"(?:^|^\$ |\| |\| `)agent-torch ((?:[a-z]+ )+[^|`\n]*--[^|`\n]*)", text, re.M)
    for words in (shlex.split(line.partition(" > ")[0], comments=True) for line in lines):
        assert build_parser(words[:1]).parse_args(words).run
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", text_of(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("block", blocks("python"))
def test_a_program_runs(block):
    assert "assert" in block
    exec(block, {})


@pytest.mark.parametrize("block", blocks("json"))
def test_json_is_valid(block):
    assert json.loads(block)


@pytest.mark.parametrize("block", blocks("hocon"))
def test_a_configuration_loads(block, tmp_path):
    file = tmp_path / "example.conf"
    file.write_text(block)
    assert read_hocon(file)
    assert bool(load_settings(config_file=str(file), environ={}).sources) == ("agent_torch" in block)


def test_the_manual_stays_short():
    assert sum(len(text_of(page).split()) for page in PAGES) < 17_500


def test_the_code_names_only_pages_that_exist():
    files = [*(ROOT / "agent_torch").rglob("*.py"), *(ROOT / "configs").glob("*.conf")]
    named = {name for file in files for name in re.findall(r"docs/\w+\.md", text_of(file))}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(PAGES[0])] == []


def test_troubleshooting_quotes_real_messages():
    source = "".join(map(text_of, (ROOT / "agent_torch").rglob("*.py")))
    tables = text_of(ROOT / "docs/troubleshooting.md").partition("## No message")[0]
    cells = re.findall(r"^\| (`.*?) \|", tables, re.M)
    quoted = [words for cell in cells for words in re.findall(r"`(.+?)`", cell)]
    assert len(quoted) > 15
    assert [words for words in quoted if words not in source] == []
