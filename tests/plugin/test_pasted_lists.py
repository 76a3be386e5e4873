"""A task's list as people paste it, in a real daemon."""

import pytest

pytestmark = pytest.mark.slow


def test_noise_is_left_out_and_any_other_stray_line_is_named(cluster):
    daemon = cluster.daemon()
    pasted = daemon.run("$ pip freeze\nWARNING: Ignoring invalid distribution -orch\ntorch==2.4.0\nplain\n")
    assert (pasted.installed["torch"], pasted.installed["plain"]) == ("2.4.0+cpu", "1.0")
    assert "plain" in daemon.run("[notice] A new release of pip is available\nplain\n").installed
    refused = daemon.run("torch==2.4.0\npip install plain\n", expect="failed")
    assert "cannot read `pip install plain`" in refused.log
