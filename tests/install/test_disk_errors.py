"""A failure of the disk is reported, with its cause."""

import errno
import os
import sys

import pytest

from agent_torch.downloads.download import Downloader
from agent_torch.environment import trees
from agent_torch.install import old_nightlies
from agent_torch.model.errors import InstallError
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import wheel_at


def failing(error):
    def fail(*arguments):
        raise error

    return fail


def test_a_hard_link_that_cannot_be_renamed_is_not_left_behind_in_silence(tmp_path, monkeypatch):
    source = tmp_path / "stored.so"
    source.write_bytes(bytes(1 << 20))
    monkeypatch.delenv("UV_LINK_MODE", raising=False)
    if sys.platform == "linux":
        monkeypatch.setattr("fcntl.ioctl", failing(OSError(errno.EOPNOTSUPP, "no clones here")))
    monkeypatch.setattr(os, "replace", failing(OSError(errno.EBUSY, "busy")))
    with pytest.raises(OSError, match="busy"):
        trees._copy(str(source), str(tmp_path / "placed.so"), trees.File("placed.so", 1 << 20, 0, 0o644))


def test_an_old_nightly_names_a_failure_that_has_no_number(tmp_path, monkeypatch):
    monkeypatch.setattr(Downloader, "download", failing(OSError("the mount is gone")))
    wheel = wheel_at("http://127.0.0.1/torch-0-py3-none-any.whl")
    with pytest.raises(InstallError, match="the mount is gone"):
        old_nightlies._fetched(wheel, "-py3-none-any.whl", Settings(), tmp_path, print)
