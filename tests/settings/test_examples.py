from pathlib import Path

import pytest

from agent_torch.model.versions import CPU
from agent_torch.settings import load_settings
from agent_torch.settings.layers import INDEX_KEYS
from agent_torch.settings.values import KEYS

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    "cpu": {"backend": CPU},
    "gpu": {"wheel_cache_gb": 80, "verify": True},
    "tpu": {"xla": "on", "xla_device": "tpu", "nearest": True},
    "mirror": {
        "index_url": ("https://artifacts.example.com/pytorch/whl", "https://standby.example.com/whl"),
        "storage_url": "https://artifacts.example.com/google-storage",
        "timeout": 10,
    },
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_sets_what_it_says_and_nothing_else(name):
    settings = load_settings(config_file=str(ROOT / "configs" / f"{name}.conf"), environ={})
    assert {key: getattr(settings, key) for key in settings.sources} == EXAMPLES[name]


def test_the_manual_names_every_key():
    manual = (ROOT / "docs" / "settings.md").read_text()
    assert [key for key in (*KEYS, *INDEX_KEYS) if f"`{key}`" not in manual] == []
