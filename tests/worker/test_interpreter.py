"""Asking an interpreter, and reading what is installed in it."""

import json
import os
import sys
import time
from pathlib import Path

import pytest

from agent_torch.environment.distributions import installed_packages
from agent_torch.environment.interpreter import inspect_interpreter
from agent_torch.environment.programs import run
from agent_torch.model.contents import parse_backend
from agent_torch.model.errors import InputError
from tests.worker.environments import VirtualEnvironment


@pytest.fixture
def env(tmp_path):
    return VirtualEnvironment(tmp_path / "my env")


def test_an_interpreter_is_understood_despite_noise_and_a_shadowing_working_folder(
    env, tmp_path, monkeypatch
):
    env.write("noise.pth", "import sys; sys.stdout.write('hello {')\n")
    (tmp_path / "json.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    interpreter = inspect_interpreter(env.python)
    assert (interpreter.site_packages, interpreter.is_virtual) == (str(env.site), True)


@pytest.mark.parametrize(
    ("python", "words"),
    [("/no/such/python", "cannot run"), ("/", "is a folder"), ("true", "did not describe itself")],
)
def test_what_is_no_python_is_bad_input(python, words):
    with pytest.raises(InputError, match=words):
        inspect_interpreter(python)


def test_torch_is_read_without_being_imported(env):
    info = env.add("torch", "2.8.0", "filelock")
    env.write(info / "direct_url.json", json.dumps({"url": "file:///wheels/torch.whl#sha256=0"}))
    env.write("torch/__init__.py", "raise SystemExit('imported')")
    env.write("torch/version.py", "__version__ = '2.8.0+cu128'\n")
    torch = installed_packages(env.python)["torch"]
    assert (str(torch.version), str(torch.backend), torch.url) == (
        "2.8.0",
        "cu128",
        "file:///wheels/torch.whl",
    )
    assert (torch.requires, torch.inherited, torch.cxx11_abi) == (("filelock",), False, None)


@pytest.mark.parametrize(("string", "cxx11"), [(b"Ss", False), (b"NSt7__cxx1112basic_stringIcE", True)])
def test_the_abi_is_read_from_libc10(env, string, cxx11):
    env.add("torch", "2.6.0")
    env.write("torch/lib/libc10.so", b"__cxx11\0_ZN3c105ErrorC1ENS_14SourceLocationE" + string)
    assert installed_packages(env.python)["torch"].cxx11_abi is cxx11


@pytest.mark.parametrize(
    ("text", "backend"),
    [
        ("__version__ = '2.1.0a0+32f93b1'\ncuda: Optional[str] = '12.2'\nhip: Optional[str] = None", "cu122"),
        ("__version__ = '1.0.0'\ncuda = '9.0.176'", "cu90"),
        ("__version__ = '2.4.0+gitabc'\ncuda = None\nhip = '6.1.40091-a8dbc0c19'", "rocm6.1"),
        ("__version__ = '2.6.0+rocm6.2.4'\ncuda = None\nhip = '6.2.41134'", "rocm6.2.4"),
        ("__version__ = '2.7.0'\ncuda = None\nxpu: Optional[str] = '20250004'", "xpu"),
        ("__version__ = '2.9.1'\ncuda: Optional[str] = None", "cpu"),
        ("", "None"),
    ],
)
def test_version_py_tells_the_back_end(text, backend):
    assert str(parse_backend(text)) == backend


def test_the_first_on_the_path_wins_and_broken_metadata_is_skipped(env, tmp_path):
    env.write("image.pth", f"{tmp_path / 'image'}\n")
    env.write(tmp_path / "image/numpy-1.0.dist-info/METADATA", "Name: numpy\nVersion: 1.0\n")
    env.write(tmp_path / "image/Torch_XLA.egg-info", b"Name: Torch_XLA\r\nVersion: 2.1\r\nAuthor: \xe9\r\n")
    env.add("numpy", "2.0")
    env.add("odd", "not-a-version")
    env.write("~orch-1.0.dist-info/METADATA", "Name: torch\nVersion: 1.0\n")
    env.write("empty-1.0.dist-info/RECORD")
    found = {name: (str(it.version), it.inherited) for name, it in installed_packages(env.python).items()}
    assert found == {"numpy": ("2.0", False), "torch-xla": ("2.1", True)}


def test_a_program_is_stopped_at_its_limit_together_with_its_children():
    outcome = run(["sh", "-c", "sleep 600 & echo $!; wait"], os.environ, 1)
    assert (outcome.status, outcome.failure) == (None, "gave no answer within 1 s")
    for _ in range(100):
        try:
            if Path(f"/proc/{int(outcome.stdout)}/stat").read_text().split()[2] == "Z":
                return
        except (FileNotFoundError, ProcessLookupError):
            return
        time.sleep(0.05)
    pytest.fail("the child is still running")


def test_a_failure_quotes_the_last_line_of_stderr():
    outcome = run([sys.executable, "-c", "raise ValueError('why')"], None, 60)
    assert outcome.failure == "ended with status 1: ValueError: why"


def test_a_virtual_environment_is_asked_again_only_when_its_answer_could_differ(env, tmp_path):
    starts = tmp_path / "starts"
    env.write("count.pth", f"import os; print(os.getpid(), file=open({str(starts)!r}, 'a'), flush=True)\n")
    inspect_interpreter(env.python)
    env.add("numpy", "2.0")
    assert "numpy" in installed_packages(env.python)
    assert len(set(starts.read_text().split())) == 1

    env.write("easy-install.pth", f"{tmp_path}\n")
    assert str(tmp_path) in inspect_interpreter(env.python).path
    assert "/extra" in inspect_interpreter(env.python, {"PYTHONPATH": "/extra"}).path
    assert "/extra" not in inspect_interpreter(env.python).path


def test_metadata_fields_may_be_folded_and_in_any_case(env):
    text = "name: a\nLicense: MIT\n Name: b\n Version: 9\nVERSION:1.0\nRequires-Dist: c\n  >=2\n"
    env.write("a-1.0.dist-info/METADATA", text)
    found = installed_packages(env.python)["a"]
    assert (str(found.version), found.requires) == ("1.0", ("c >=2",))
