"""What a daemon publishes of itself, and what others read from it."""

import datetime
import json

import attrs
import pytest

from agent_torch.fleet.profiles import (
    METADATA_PREFIX,
    PackageManager,
    id_of,
    profile_in_tags,
    profile_text,
    read_profile,
    remembered,
    remembered_profiles,
    tag_of,
)
from agent_torch.model.findings import Code
from agent_torch.model.python_choice import Pythons
from agent_torch.model.settings import Settings
from agent_torch.model.versions import CPU, backend_named
from tests.support.agent_queue import profile_like

KINDS = {
    **{name: profile_like(name) for name in ("cpu", "t4", "rtx5090", "gh200", "mi300x")},
    "switches": profile_like("t4", takes_task_settings=True, uses_images=True, leaves_tasks=False),
    "pythons": profile_like("t4", pythons=Pythons(installed=("3.8", "3.13"))),
    "supply": profile_like(
        "t4", pythons=Pythons(installed=("3.9.2",), fetchable=("3.12",), fallback="3.9.2")
    ),
    "one python": profile_like("t4", pythons=Pythons()),
    "installer": profile_like("t4", installer=PackageManager.UV),
    "dynamic": profile_like("t4", gpus_by_queue=frozenset([("a", 1), ("b", 2)])),
    "broken": profile_like("cpu", broken="the driver does not work"),
    "lenient": profile_like(
        "t4", Settings(nearest=True, nightly=True, mend=False, xla="on", xla_device="cpu")
    ),
    "strict": profile_like("t4", Settings(strict=True, fail_on=(Code.IDLE_ACCELERATOR, Code.VERSION_MOVED))),
    "later code": profile_like(
        "t4", Settings(fail_on=(Code.CONFLICT, Code.PYTHON_MOVED), as_of="2025-03-01")
    ),
    "ceiling": profile_like("t4", Settings(cuda_ceiling=(11, 8), backend=backend_named("cu118"))),
    "no cuda": profile_like("cpu", Settings(cuda_ceiling=(0, 0), backend=CPU)),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_profile_reads_back_as_the_same_kind_with_the_same_id(name):
    read = profile_in_tags(["gpu", tag_of(KINDS[name])])
    assert read == KINDS[name]
    assert id_of(read) == id_of(KINDS[name])


def test_kinds_that_differ_have_different_ids():
    assert len(set(map(id_of, KINDS.values()))) == len(KINDS)


def test_a_worker_keeps_its_id_when_it_fetches_a_python():
    before = Pythons(installed=("3.11.7",), fetchable=("3.12", "3.13"), fallback="3.11.7")
    after = attrs.evolve(before, installed=("3.11.7", "3.12.4"))
    assert id_of(profile_like("t4", pythons=before)) == id_of(profile_like("t4", pythons=after))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("supply", "pythons", ["3.11", "3.12", "3.9"]),
        ("one python", "pythons", ["3.11"]),
        ("later code", "settings", {"as_of": "2025-03-01", "fail_on": ["conflict"]}),
    ],
)
def test_the_keys_that_the_first_release_reads_keep_their_meaning(name, key, value):
    assert json.loads(profile_text(KINDS[name]))[key] == value


def test_no_address_or_path_is_published():
    url = "https://user:secret@mirror.example/whl"
    settings = Settings(
        index_url=(url,),
        extra_index_url=(url,),
        extension_indexes=(url,),
        find_links=(url,),
        storage_url=url,
        extensions_url=url,
        **dict.fromkeys(("worker", "table", "cache_dir"), "/home/secret"),
    )
    kind = profile_like("t4", settings)
    kind = attrs.evolve(kind, worker=attrs.evolve(kind.worker, sources={"driver": "/home/secret"}))
    assert profile_text(kind) == profile_text(profile_like("t4"))


@pytest.mark.parametrize(
    "profile",
    [
        "",
        "[]",
        "null",
        "{}",
        '{"worker": 1}',
        '{"worker": {"os": "plan9"}}',
        pytest.param(profile_text(KINDS["supply"]).replace("3.9.2", "new"), id="python"),
        pytest.param(profile_text(KINDS["dynamic"]).replace('"a":1', '"a":1e999'), id="infinite"),
        pytest.param("[" * 5000, id="deep"),
    ],
)
def test_a_profile_that_cannot_be_read_is_no_kind(profile):
    assert read_profile(profile) is None


def test_keys_of_a_later_release_are_passed_over():
    profile = profile_text(KINDS["t4"]).replace("{", '{"novel":1,"settings":{"novel":2},', 1)
    assert read_profile(profile) == KINDS["t4"]


def test_a_queue_forgets_a_kind_that_was_last_seen_a_week_before_the_others():
    last = datetime.date(2025, 3, 10)
    ages = {"t4": 0, "rtx5090": 6, "gh200": 7, "broken": 0}
    metadata = {
        METADATA_PREFIX + name: remembered(KINDS[name], last - datetime.timedelta(days=age))
        for name, age in ages.items()
    }
    metadata.update({"owner": "someone", METADATA_PREFIX + "odd": "no date"})
    assert remembered_profiles(metadata) == [KINDS["t4"], KINDS["rtx5090"]]
