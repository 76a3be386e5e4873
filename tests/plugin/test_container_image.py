"""The look into the default image, with a script in the place of docker."""

import shutil
import sys

import pytest

from agent_torch.plugin import container_image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="containers are Linux's")

NOT_PULLED = """\
echo "docker: No such image: old" >&2
echo "Run 'docker run --help' for more information" >&2
exit 125
"""
# The last argument is the probe, which then looks on the test's PATH.
RUNS_THE_PROBE = 'eval "${@: -1}"'
BASH, SLEEP = shutil.which("bash"), shutil.which("sleep")


@pytest.fixture
def look(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def look_with(programs):
        for name, script in programs.items():
            (tmp_path / name).write_text(f"#!{BASH}\n{script}")
            (tmp_path / name).chmod(0o755)
        return container_image.outdated_default_image({}.get, ["old"])

    return look_with


@pytest.mark.parametrize(("newest", "is_outdated"), [("python3.7", True), ("python3.10", False)])
def test_the_newest_python_decides(look, capsys, newest, is_outdated):
    assert bool(look({"docker": RUNS_THE_PROBE, "python3.6": "", newest: ""})) is is_outdated
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("programs", "cause"),
    [
        ({}, "docker cannot start: No such file or directory"),
        ({"docker": NOT_PULLED}, "docker ended with status 125: docker: No such image: old"),
        ({"docker": RUNS_THE_PROBE}, "it has none on its PATH"),
    ],
)
def test_a_probe_that_fails_is_reported_beside_the_output(look, capsys, programs, cause):
    assert look(programs) is None
    note = f"agent-torch: note: the Python of the default image old is not checked: {cause}\n"
    assert capsys.readouterr() == ("", note)


def test_a_probe_that_times_out_is_reported_and_its_half_answer_does_not_count(look, capsys, monkeypatch):
    monkeypatch.setattr(container_image, "_PROBE_SECONDS", 0.5)
    assert look({"docker": f"echo /usr/bin/python3.6; {SLEEP} 60"}) is None
    assert "is not checked: docker gave no answer within 0.5 s" in capsys.readouterr().err
