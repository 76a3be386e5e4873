"""A real torch beside real builds of fbgemm-gpu-cpu, whose metadata does not name torch."""

import os
import subprocess
import sys

import pytest

from agent_torch.doctor import examine, static_checks
from agent_torch.model.settings import Settings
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

    findings = static_checks(examine(str(python), load_worker("cpu"), Settings(), os.environ))
    (finding,) = (each for each in findings if "fbgemm" in each.message)
    assert (finding.check, finding.status) == ("symbols", "ok" if fits else "failed")
    assert f"fbgemm-gpu-cpu {version}" in finding.message

    imported = subprocess.run([python, "-c", "import fbgemm_gpu"], capture_output=True, text=True)
    assert (imported.returncode == 0, "undefined symbol" in imported.stderr) == (fits, not fits)


def test_an_open_torch_beside_a_pinned_fbgemm_ends_in_an_environment_that_computes(index, tmp_path):
    """The index's torch 2.9.1 leads to the real one. Its newer torch, which pip would take, is hollow."""
    (site,) = real_torch.torch_python().parent.parent.glob("lib/python3.12/site-packages")
    bridge = f"import sys; sys.path.insert(0, {str(site)!r})\n"
    index.add("/whl/cpu/torch-2.9.1+cpu-py3-none-any.whl", files={"real_torch.pth": bridge})
    index.add("/whl/cpu/torch-2.10.0+cpu-py3-none-any.whl")
    wheels = tools.downloaded_wheels("fbgemm-gpu-cpu==1.4.0", python=real_torch.torch_python())
    index.files.update({f"/simple/{wheel.name}": wheel.read_bytes() for wheel in wheels.glob("*.whl")})
    index.add("/simple/numpy-2.2.0-py3-none-any.whl")
    subprocess.run([real_torch.torch_python(), "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = tmp_path / "venv" / "bin" / "python"

    install = [sys.executable, "-m", "agent_torch", "install", "-", "--python", python, "--worker", "cpu"]
    subprocess.run(
        [*install, "--index-url", index.url],
        input=b"torch\nfbgemm-gpu-cpu==1.4.0\n",
        env=tools.installer_environ(index),
        check=True,
    )
    program = (
        "import torch, fbgemm_gpu\n"
        "print(torch.ops.fbgemm.asynchronous_complete_cumsum(torch.tensor([1, 2, 3])).tolist())"
    )
    assert subprocess.check_output([python, "-c", program], text=True).strip() == "[0, 1, 3, 6]"
    assert not [path for path in index.downloads if "2.10.0" in path]
