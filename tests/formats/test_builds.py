"""What a source build leaves on a worker, in format 1, is found again."""

import shutil
from pathlib import Path

from agent_torch.inputs.line_syntax import parse_line
from agent_torch.install.building.build_receipts import BuildKey, Remembered, is_built_from_a_location
from agent_torch.install.building.kept_wheels import KeptWheels
from agent_torch.model.settings import Settings


def test_the_kept_wheel_the_receipt_and_the_remembered_lines(tmp_path):
    stored = Path(shutil.copytree(Path(__file__).with_name("builds-1"), tmp_path / "stored"))
    cache = str(stored / "cache")
    wheel = KeptWheels(Settings(cache_dir=cache), print).find(BuildKey("a" * 32, "b" * 32))
    assert wheel.name == "answer-1.0-py3-none-any.whl"
    assert is_built_from_a_location(stored / "answer-1.0.dist-info")
    assert parse_line("answer==1.0") in Remembered(cache)
    assert parse_line("answer==2.0") not in Remembered(cache)
