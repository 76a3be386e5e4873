"""The rule for which Python a record gets."""

import pytest
from packaging.specifiers import SpecifierSet

from agent_torch.model.python_choice import ANY_PYTHON, Pythons, RecordedPython, python_for

HERE = Pythons(
    installed=("3.9.18", "3.11.7", "3.13.0"), fetchable=("3.10", "3.11", "3.14"), fallback="3.9.18"
)


def recorded(release="", *ranges):
    return RecordedPython(release, tuple(map(SpecifierSet, ranges)))


@pytest.mark.parametrize(
    ("record", "version", "is_moved"),
    [
        (recorded(), "3.11.7", False),
        (recorded("3"), "3.9.18", False),
        (recorded("3.13"), "3.13.0", False),
        (recorded("3.11"), "3.11.7", False),
        (recorded("3.10"), "3.10", False),
        (recorded("3.12"), "3.9.18", True),
        (recorded("3.12", ">=3.12"), "3.13.0", True),
        (recorded("3.11", ">=3.11.9"), "3.11", False),
        (recorded("", ">=3.8"), "3.11.7", False),
        (recorded("", "<3.11"), "3.9.18", False),
        (recorded("", "==3.10.*", ">=3.14"), "3.10", False),
        (recorded("", "==3.12.*"), "3.11.7", False),
    ],
)
def test_a_record_gets_its_own_python_or_the_best_other(record, version, is_moved):
    assert python_for(record, "3.11.7", HERE) == version
    assert record.is_moved_by(version) == is_moved


def test_a_worker_that_does_not_tell_has_any():
    assert python_for(recorded("3.8"), "3.11", ANY_PYTHON) == "3.8"
    assert python_for(recorded("", ">=3.13"), "3.11", ANY_PYTHON) == "3.13"


@pytest.mark.parametrize(
    ("binary", "release"),
    [
        ("python3.12", "3.12"),
        ("/opt/env/bin/python3.9.18", "3.9"),
        ("python3", "3"),
        *((other, "") for other in ("python", "python2.7", "/bin/bash", "python3.*", "", None)),
    ],
)
def test_a_binary_names_a_release(binary, release):
    assert RecordedPython.of_binary(binary).release == release


def test_an_unusual_python_is_moved_by_any_but_itself():
    threaded = RecordedPython.of_binary("/usr/bin/python3.13t")
    assert threaded.is_moved_by("3.13.1")
    assert threaded.is_moved_by("3.14.0", free_threaded=True)
    assert not threaded.is_moved_by("3.13.1", free_threaded=True)
    assert threaded.within(recorded("", ">=3.9")).is_moved_by("3.11.2")
    assert RecordedPython.of_binary("python2").is_moved_by("3.11.2")
    assert not RecordedPython.of_binary("python3.7m").is_moved_by("3.7.9")


def test_a_task_s_release_comes_before_its_project_s_unless_the_range_excludes_it():
    project = recorded("3.12", ">=3.11")
    assert recorded("3.11").within(project).release == "3.11"
    assert recorded("3.10").within(project).release == "3.12"
    assert recorded("3").within(project).release == "3.12"
    assert recorded("3.10").within(recorded("", ">=3.11")).release == ""
