"""The date takes no project back to a release that lacks an extra which is asked of it."""

import pytest

from tests.install.conftest import new_environment, uv_env  # noqa: F401 (fixtures)
from tests.install.test_dating import install, publish


@pytest.fixture
def env(uv_env, index):  # noqa: F811
    """``newer`` is of after the day, and its extra needs one of ``lib``'s."""
    publish(index, "newer-1.0", "2026-06-01", 'lib[fast]; extra == "all"')
    publish(index, "lib-3.0", "2026-01-01", 'speed; extra == "fast"')
    publish(index, "speed-1.0", "2024-01-01")
    return uv_env


def test_a_project_moves_forward_to_the_first_release_with_the_extra(env, index):
    publish(index, "lib-1.0", "2024-01-01")
    publish(index, "lib-2.0", "2025-01-01", 'speed; extra == "fast"')
    log = install(env, "newer[all]==1.0")
    assert env.versions == {"newer": "1.0", "lib": "2.0", "speed": "1.0"}
    assert "these are later: lib 2.0 [date-moved]" in log


@pytest.mark.slow
def test_so_does_one_that_is_bound_to_an_index_and_no_namesake_is_asked_for(env, index):
    publish(index, "lib-1.0", "2024-01-01", folder="/team")
    publish(index, "lib-2.0", "2025-01-01", 'speed; extra == "fast"', folder="/team")
    project = env.folder / "pyproject.toml"
    project.write_text(
        '[project]\nname = "demo"\nversion = "1"\ndependencies = ["newer[all]==1.0", "lib"]\n'
        '[tool.uv.sources]\nlib = { index = "team" }\n'
        f'[[tool.uv.index]]\nname = "team"\nurl = "{index.origin}/team"\nexplicit = true\n'
    )
    assert "lib 2.0 [date-moved]" in env.command("install", project, "--as-of", "2024-08-01")
    assert env.versions == {"newer": "1.0", "lib": "2.0", "speed": "1.0"}
    assert not [path for _, path in index.requests if path.startswith("/simple/lib")]


@pytest.mark.slow
def test_an_extra_that_needed_something_else_on_the_day_moves_nothing(env, index):
    publish(index, "lib-1.0", "2024-01-01", 'haste; extra == "fast"')
    publish(index, "haste-1.0", "2024-01-01")
    assert "date-moved" not in install(env, "newer[all]==1.0")
    assert env.versions == {"newer": "1.0", "lib": "1.0", "haste": "1.0"}


@pytest.mark.slow
def test_an_extra_that_no_release_has_moves_nothing(env, index):
    publish(index, "lib-1.0", "2024-01-01")
    publish(index, "lib-4.0", "2026-02-01", "speed")
    assert "date-moved" not in install(env, "lib[typo]")
    assert env.versions == {"lib": "1.0"}


@pytest.mark.slow
def test_what_the_newer_pins_own_extra_needs_is_installed_though_it_is_later(env, index):
    publish(index, "tool-1.0", "2026-06-01", 'young; extra == "all"')
    publish(index, "young-1.0", "2025-01-01")
    assert "young 1.0 [date-moved]" in install(env, "tool[all]==1.0")
