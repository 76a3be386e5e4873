"""``nearest`` moves the Python where no torch for the record's runs."""

import attrs
import pytest

from agent_torch.fleet.predictions import with_nearest_python
from agent_torch.index.catalog import Catalog
from agent_torch.model.python_choice import Pythons
from agent_torch.model.settings import Settings
from agent_torch.record.formats import read_record
from agent_torch.worker.description import load_worker

OTHERS = Pythons(installed=("3.7.16", "3.11.7"), fetchable=("3.10", "3.12"))


@pytest.mark.parametrize(
    ("line", "worker", "pythons", "nearest", "python"),
    [
        ("torch==2.4.1", "rtx5090", OTHERS, True, "3.10"),
        ("torch==2.4.1+cpu", "rtx5090", OTHERS, True, "3.10"),
        ("torch==2.4.1", "rtx5090", OTHERS, False, "3.8"),
        ("torch==2.4.1", "rtx5090", Pythons(installed=("3.7.16",)), True, "3.8"),
        ("torch==1.9.0", "h100", OTHERS, True, "3.8"),
    ],
)
def test_the_python_moves_only_if_torch_alone_cannot(tmp_path, line, worker, pythons, nearest, python):
    settings = Settings(offline=True, nearest=nearest, strict=True, cache_dir=str(tmp_path))
    recorded = attrs.evolve(load_worker(worker), python="3.8")
    moved = with_nearest_python(read_record(line), recorded, pythons, settings, Catalog(settings))
    assert moved.python == python
