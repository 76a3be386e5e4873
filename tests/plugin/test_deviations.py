"""A record keeps what the task asked for, and not the compromise that one worker made."""

import pytest
from packaging.version import Version

from agent_torch.model.wheel import Installed
from agent_torch.plugin.install_record import as_asked
from agent_torch.record.line_syntax import parse_line
from tests.requirements.helpers import worker


@pytest.mark.parametrize(
    ("asked", "frozen", "recorded"),
    [
        ("torch==2.6.0", "torch==2.7.0", "torch==2.6.0"),
        ("torch>=2", "torch==2.7.0", "torch==2.7.0"),
        ("torch==2.8.0 flash-attn==2.8.3", "torch==2.8.0", "torch==2.8.0 flash-attn==2.8.3"),
        ("cupy-cuda13x==13.6.0", "torch==2.8.0 cupy-cuda12x==13.6.0", "torch==2.8.0 cupy-cuda13x==13.6.0"),
        ("torch==2.8.0 nvidia-cublas-cu12==12.8.4.1", "torch==2.8.0", "torch==2.8.0"),
    ],
    ids=["moved", "open", "dropped", "variant", "library"],
)
def test_the_record(asked, frozen, recorded):
    pins = (pin.split("==") for pin in frozen.split())
    installed = {name: Installed(name=name, version=Version(version)) for name, version in pins}
    lines = list(map(parse_line, asked.split()))
    assert as_asked(frozen.split(), lines, installed, worker("t4")) == recorded.split()
