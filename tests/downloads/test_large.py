import shutil

import pytest

from agent_torch.model.files import file_sha256
from tests.downloads.large import BLOCK_BYTES, interrupted_download


@pytest.mark.slow
def test_a_download_of_2_gb_resumes_after_each_of_three_interruptions(tmp_path):
    try:
        served, path, _ = interrupted_download(tmp_path / "cache", blocks=2000)
        assert (path.stat().st_size, file_sha256(path)) == (2 * 10**9, served.sha256)
        # What the sockets held when a process was killed is sent again.
        assert [start / BLOCK_BYTES for start in served.starts] == pytest.approx([0, 500, 1000, 1500], abs=50)
    finally:
        shutil.rmtree(tmp_path / "cache")
