"""Importing a record's packages, in real interpreters."""

import json
import os
from datetime import date

import pytest

from agent_torch.cli.main import main
from agent_torch.doctor import examine, import_checks
from agent_torch.doctor.modules import Modules
from agent_torch.environment.distributions import distributions
from agent_torch.environment.interpreter import inspect_interpreter
from agent_torch.facts.import_errors import excuse_for
from agent_torch.model.settings import Settings
from agent_torch.record.line_syntax import parse_line
from agent_torch.worker.description import load_worker
from tests.install.environments import Environment

DAYS = {"reader": date(2023, 10, 24), "arrow": date(2026, 7, 1), "calm": date(2022, 1, 1)}


def add(env, name, code="", *requires, version="1.0", files=None):
    files = files or {f"{name}/__init__.py": code}
    info = env.add(name, version, *requires)
    (info / "RECORD").write_text("".join(f"{path},,\n" for path in files))
    for path, text in files.items():
        env.write(path, text)


def results(env, *listed, days=DAYS, **options):
    lines = list(map(parse_line, listed))
    examined = examine(env.python, load_worker("cpu"), Settings(), os.environ)
    return list(import_checks(examined, lines, lambda _: days, **options))


def test_the_module_that_stands_for_a_project(env):
    layouts = {
        "pyyaml": ["_yaml/__init__.py", "yaml/__init__.py"],
        "protobuf": ["google/protobuf/__init__.py", "google/protobuf/a.py", "google/_upb/_message.abi3.so"],
        "careless": ["tests/__init__.py", "setup.py", "small.py", "large/__init__.py", "large/a.py"],
        "native": ["native.cpython-311-x86_64-linux-gnu.so", "native.libs/libz.so"],
        "program": ["../../../bin/program.py", "program/data.json"],
    }
    for name, paths in layouts.items():
        (env.add(name, "1.0") / "RECORD").write_text("".join(f"{path},,\n" for path in paths))
    (env.add("egg", "1.0") / "top_level.txt").write_text("yolk\n")
    modules = Modules(distributions(inspect_interpreter(env.python)))
    found = list(map(modules.main_of, [*layouts, "egg"]))
    assert found == ["yaml", "google.protobuf", "large", "native", None, "yolk"]


@pytest.mark.parametrize(
    ("error", "need"),
    [
        ("ModuleNotFoundError: No module named 'winreg'", "another operating system"),
        ("AttributeError: module 'ctypes' has no attribute 'windll'", "another operating system"),
        ("RuntimeError: pyreadline is for Windows only", "another operating system"),
        ("KeyError: 'DISPLAY'", "a display"),
        ("ModuleNotFoundError: No module named '_tkinter'", "a display"),
        ("OSError: Could not find kaggle.json", "a network or a login"),
        ("ImportError: libGL.so.1: cannot open shared object file", None),
        ("ImportError: cannot import name 'display' from 'IPython.core.display'", None),
        ("ImportError: cannot import name 'credentials' from 'google.auth'", None),
        ("ImportError: cannot import name 'hann' from 'scipy.signal.windows'", None),
    ],
)
def test_what_no_install_can_mend(error, need):
    assert excuse_for(error) == need


def test_sound_packages_share_one_process_in_an_empty_folder(env, tmp_path):
    trace = tmp_path / "pids"
    code = "import os, sys; assert not (os.listdir() or sys.argv[1:])\n"
    code += f"print(os.getpid(), file=open({str(trace)!r}, 'a'))"
    for name in ("one", "two", "unlisted"):
        add(env, name, code)
    (result,) = results(env, "one", "two==1.0", "colorama; sys_platform == 'win32'", "pywin32")
    assert (result.status, result.message) == ("ok", "imported one, two")
    first, second = trace.read_text().split()
    assert first == second


def test_it_goes_on_after_a_crash_and_an_exit_and_blames_none_for_another(env):
    add(env, "crashes", "import os; os.abort()")
    add(env, "exits", "raise SystemExit('bye')")
    add(env, "spoils", "import sys; sys.spoiled = True")
    add(env, "delicate", "import sys; assert not hasattr(sys, 'spoiled')")
    crash, ending, rest = results(env, "crashes", "exits", "spoils", "delicate")
    assert (crash.status, ending.status, rest.message) == ("failed", "failed", "imported spoils, delicate")
    assert crash.message == "crashes 1.0 does not import: it crashed (Aborted) [import-failed]"
    assert ending.message == "exits 1.0 does not import: SystemExit: bye [import-failed]"


def test_it_goes_on_after_a_hang(env):
    for name in ("hangs", "too"):
        add(env, name, "import time; time.sleep(600)")
    assert [result.message for result in results(env, "hangs", "too", time_limit=0.1)] == [
        f"{name} 1.0 does not import: it took more than 0.1 s [import-failed]" for name in ("hangs", "too")
    ]


DATED = (
    'arrow 27.0 (2026-07-01) is newer than reader 2.0: list "arrow<27.0", '
    "or make a new environment with as_of 2023-10-24"
)


@pytest.mark.parametrize(
    ("code", "listed", "days", "fix"),
    [
        ("import arrow; arrow.Gone", [], DAYS, DATED),
        ("import arrow; arrow.fail()", [], DAYS, DATED),
        ("import arrow; arrow.fail(gone=True)", [], DAYS, DATED),
        ("from arrow import Gone", [], {}, "the record leaves arrow 27.0 open"),
        ("import arrow.gone", ["arrow==27.0"], DAYS, "reader 2.0 and arrow 27.0 may not go together"),
        ("import pkg_resources", [], DAYS, 'list "setuptools<82", which reader imports'),
        ("raise ModuleNotFoundError(name='_lzma')", [], DAYS, "use another Python: this one was compiled"),
        ("import unheard.of", [], DAYS, "list the package that has the module unheard,"),
    ],
)
def test_the_fix_names_the_dependency_or_the_date(env, code, listed, days, fix):
    add(env, "reader", code, "calm", "arrow", version="2.0")
    add(env, "arrow", "def fail(): raise TypeError", version="27.0")
    add(env, "calm")
    result = results(env, "reader==2.0", *listed, days=days)[0]
    assert (result.status, result.fix[: len(fix)]) == ("failed", fix)


@pytest.mark.parametrize(
    ("code", "absent", "fix"),
    [
        ("import yaml", "pyyaml", "install what reader needs: pyyaml"),
        ("import pkg_resources", "unrelated", 'list "setuptools<82", which reader imports'),
        ("import its_host", "triton", "list the package that has the module its_host, which reader imports"),
    ],
)
def test_an_absent_dependency_is_blamed_only_if_it_may_have_the_module(env, code, absent, fix):
    add(env, "reader", code, absent)
    assert [result.fix for result in results(env, "reader")] == [fix]


def test_an_absent_package_is_named_once_and_pytorch_means_torch(env):
    (result,) = results(env, "pytorch==2.4.1", "absent", "absent>=1")
    assert result.message == "listed, and not installed: absent [import-failed]"


def test_a_message_about_a_time_out_is_no_hang(env):
    add(env, "chatty", "import sys; sys.spoiled = True; print('Timeout (seconds): 5', file=sys.stderr)")
    add(env, "delicate", "import sys; assert not hasattr(sys, 'spoiled')")
    assert [result.message for result in results(env, "chatty", "delicate")] == ["imported chatty, delicate"]


def test_what_may_never_be_imported_only_warns(env):
    names = [f"part{number}" for number in range(10)]
    for name in names:
        add(env, name)
    add(env, "whole", "", *names)
    add(env, "plugin", "import its_host")
    add(env, "registry", "import winreg")
    add(env, "old", "import pkg_resources")

    def statuses(*listed):
        return {result.message.split()[0]: result.status for result in results(env, *listed)}

    assert statuses("plugin", "registry", "absent") == {
        "listed,": "failed",
        "plugin": "failed",
        "registry": "warning",
    }
    assert statuses("whole", *names, "plugin", "old") == {
        "plugin": "warning",
        "old": "failed",
        "imported": "ok",
    }
    assert statuses() == {"old": "warning", "plugin": "warning", "registry": "warning", "imported": "ok"}


def test_verify_and_the_doctor_get_the_date_from_the_index(tmp_path, index, monkeypatch, capfd):
    env = Environment(tmp_path, "uv", index, monkeypatch, capfd)
    files = {"reader/__init__.py": "from arrow import Gone"}
    index.add("/simple/reader-2.0-py3-none-any.whl", ["arrow"], files, on="2023-10-24")
    index.add("/simple/arrow-27.0-py3-none-any.whl", on="2026-07-01")
    monkeypatch.setenv("AGENT_TORCH_VERIFY", "true")
    log = env.install("reader", status=1)
    assert "reader 2.0 does not import: ImportError: cannot import name 'Gone'" in log
    assert f"[import-failed]\nhint: {DATED}" in log

    monkeypatch.setenv("AGENT_TORCH_WORKER", "cpu")
    main(["doctor", str(tmp_path / "requirements.txt"), "--python", env.python, "--json"])
    finding = json.loads(capfd.readouterr().out)["findings"][-1]
    assert (finding["check"], finding["status"], finding["fix"]) == ("imports", "failed", DATED)
