"""A real torch beside real builds of fbgemm-gpu-cpu, whose metadata does not name torch."""

import os
import subprocess

import pytest

from agent_torch.doctor import static_checks
from agent_torch.worker.description import load_worker
from tests.support import real_torch, tools

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("version", "fits"), [("1.4.0", True), ("1.5.0", False)])
def test_the_doctor_foretells_whether_the_import_works(tmp_path, version, fits):
    """Release 1.4 is for torch 2.9, and 1.5 for 2.10."""
    wheels = tools.downloaded_wheels(f"fbgemm-gpu-cpu=={version}", python=real_torch.torch_python())
    python = real_torch.inheriting_python(tmp_path / "venv")
    subprocess.run(
        [python, "-m", "pip", "install", "--no-index", "--no-deps", *wheels.glob("*.whl")], check=True
    )

    findings = static_checks(str(python), load_worker("cpu"), os.environ)
    (finding,) = (each for each in findings if "fbgemm" in each.message)
    assert (finding.check, finding.status) == ("symbols", "ok" if fits else "failed")
    assert f"fbgemm-gpu-cpu {version}" in finding.message

    imported = subprocess.run([python, "-c", "import fbgemm_gpu"], capture_output=True, text=True)
    assert (imported.returncode == 0, "undefined symbol" in imported.stderr) == (fits, not fits)
