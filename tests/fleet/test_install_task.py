from tests.install.environments import Environment
from tests.support.releases import publish_bare_releases


def test_install_takes_a_task_and_keeps_the_python_that_it_is_given(
    site, index, tmp_path, monkeypatch, capfd
):
    publish_bare_releases(index)
    env = Environment(tmp_path, "uv", index, monkeypatch, capfd)
    task = site.add_task(["torch==2.4.0", "plain"], binary="python3.7")
    log = env.command("install", "--task", task.id, worker="old-gpu")
    assert env.versions == {"torch": "2.4.0+cu118", "plain": "1.0"}
    assert "the record is for Python 3.7" in log
