"""``verify`` imports a task's packages, whoever has installed them."""

import pytest

from tests.plugin.conftest import said

pytestmark = [pytest.mark.slow, pytest.mark.release]


def test_verify_imports_after_the_agents_install_and_on_a_cache_hit(cluster, index):
    code = "import os; assert not os.environ.get('BREAK'), 'broken today'"
    for name in ("first", "second"):
        index.add(f"/simple/{name}-1.0-py3-none-any.whl", files={f"{name}/__init__.py": code})
    daemon = cluster.daemon(worker="cpu", settings={"verify": True}, config="agent.enable_task_env: true")
    assert "checked: imported first" in said(daemon.run("first==1.0"))

    cached = daemon.run("first==1.0", environ={"BREAK": "1"}, expect="failed")
    built = daemon.run("second==1.0", environ={"BREAK": "1"}, expect="failed")
    assert ["Using Cached environment" in task.log for task in (cached, built)] == [True, False]
    for task in (cached, built):
        assert "1.0 does not import: AssertionError: broken today [import-failed]" in said(task)
