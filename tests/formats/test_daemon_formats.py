"""What a daemon or a build stored in an earlier release. Each folder is kept as it was written."""

import json
from pathlib import Path

from agent_torch.fleet.profiles import METADATA_PREFIX, id_of, profile_in_tags, remembered_profiles
from agent_torch.model.findings import Code
from agent_torch.model.python_choice import Pythons
from agent_torch.model.settings import Settings
from agent_torch.plugin.cache_venvs import kept_findings
from agent_torch.record.line_syntax import parse_line

HERE = Path(__file__).parent


def test_a_workers_tag_and_its_queues_metadata():
    kind = profile_in_tags((HERE / "profile-1" / "tag.txt").read_text().splitlines())
    assert (kind.worker.devices, kind.pythons.installed) == (("7.5",), ("3.10", "3.11"))
    assert (kind.takes_task_settings, kind.uses_images, kind.leaves_tasks) == (True, False, True)
    assert kind.settings(Settings()) == Settings(
        nearest=True, fail_on=(Code.IDLE_ACCELERATOR,), cuda_ceiling=(12, 1)
    )

    metadata = json.loads((HERE / "profile-1" / "queue-metadata.json").read_text())
    assert remembered_profiles(metadata) == [kind]
    # Daemons of two releases must give a kind the same ID, as tasks record it.
    assert list(metadata) == [METADATA_PREFIX + id_of(kind)]


def test_a_tag_with_memory_pythons_and_an_installer():
    kind = profile_in_tags((HERE / "profile-2" / "tag.txt").read_text().splitlines())
    assert (kind.worker.memory_gb, kind.installer, kind.ranks_tasks) == (80, "uv", True)
    assert kind.pythons == Pythons(installed=("3.11.7", "3.9.2"), fetchable=("3.12",), fallback="3.9.2")
    assert [len(kind.serving(queue).worker.devices) for queue in ("0123abcd", "other")] == [1, 2]
    assert (kind.settings(Settings()).as_of, id_of(kind)) == ("2025-03-01", "f6dbea4547")


def test_the_findings_of_a_cached_venv_whose_notes_on_one_list_are_for_that_list_alone():
    same, other = (
        kept_findings(HERE / "findings-1", [parse_line(line)]) for line in ("torch==2.6.0", "torch==2.7.0")
    )
    assert same == [
        Code.VERSION_MOVED.warning("torch 2.7.0 stands in for 2.6.0"),
        Code.INDEX_FALLBACK.note("using the static table"),
    ]
    assert other == same[:1]
