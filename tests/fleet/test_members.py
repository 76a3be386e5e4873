import json
from pathlib import Path

import attrs
import pytest

from agent_torch.fleet.members import load_fleet
from agent_torch.model.errors import InputError
from agent_torch.model.settings import Settings
from agent_torch.model.versions import backend_named
from agent_torch.worker.description import load_worker

EXAMPLE = Path(__file__).parents[2] / "configs" / "fleet.conf"
T4, H100 = load_worker("t4"), load_worker("h100")


@pytest.fixture
def fleet(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "fleet.conf").write_bytes(text.encode(encoding))
        return load_fleet(str(tmp_path / "fleet.conf"))

    return load


def workers(fleet):
    return {name: kind.worker for name, kind in fleet.workers.items()}


def test_the_example_shows_every_way_to_describe_a_worker():
    fleet = load_fleet(str(EXAMPLE))
    assert list(fleet.workers) == ["build-1", "train-1", "train-2", "old-1", "infer-1", "amd"]
    assert workers(fleet)["train-2"] == attrs.evolve(H100, python="3.12")
    assert workers(fleet)["old-1"].devices == ("7.0", "7.0")
    assert fleet.queues["gpu"] == ("train-1", "train-2", "old-1")
    assert fleet.queues["amd"] == ("amd",)


def test_a_description_is_found_beside_the_fleet_file_or_pasted_into_it(fleet, tmp_path):
    detected = json.dumps(attrs.evolve(T4, sources={"driver": "nvidia-smi"}).to_json())
    (tmp_path / "lab.json").write_text(detected)
    loaded = fleet(f'workers {{ a: lab.json, b: {detected}, "c.example.com": t4 }}')
    assert list(loaded.profiles.values()) == [("a", "b", "c.example.com")]


def test_substitutions_and_includes_work(fleet, tmp_path):
    (tmp_path / "more.conf").write_text("workers.b: t4")
    text = 'base { like: h100 }\nworkers { a: ${base} { python: "3.9" } }\ninclude "more.conf"'
    assert workers(fleet(text)) == {"a": attrs.evolve(H100, python="3.9"), "b": T4}


def test_a_list_of_names_is_a_fleet(fleet):
    assert workers(fleet("workers: [t4, h100]")) == {"t4": T4, "h100": H100}


def test_a_name_of_the_fleet_beats_the_built_in_one_wherever_it_stands(fleet):
    entry = '{ like: t4, python: "3.9" }'
    loaded = workers(fleet(f't4: 1\nworkers {{ a: t4, t4 {{ like: h100, glibc: "2.28" }}, b {entry} }}'))
    assert loaded["a"] == loaded["t4"] == attrs.evolve(H100, glibc="2.28")
    assert loaded["b"] == attrs.evolve(H100, glibc="2.28", python="3.9")


def test_a_worker_may_refine_the_built_in_one_of_its_name(fleet):
    assert workers(fleet('workers { t4 { like: t4, python: "3.9" } }'))["t4"] == attrs.evolve(
        T4, python="3.9"
    )


def test_another_driver_does_not_inherit_the_old_ones_cuda(fleet):
    loaded = workers(
        fleet('workers { a { like: t4, driver_cuda: "12.2" }, b { like: a, driver: "580.95.05" } }')
    )
    assert (loaded["a"].driver_cuda, loaded["b"].driver_cuda) == ("12.2", None)


def test_a_queue_may_describe_several_workers(fleet):
    loaded = fleet("workers { a: cpu }\nqueues { mixed: [a, t4, { like: h100 }, a] }")
    assert loaded.queues == {"mixed": ("a", "mixed/t4", "mixed/3")}
    assert workers(loaded)["mixed/3"] == H100


def test_own_settings_make_another_kind_and_beat_the_shared_ones(fleet):
    loaded = fleet("workers { a: t4, b { like: t4, backend: cpu, xla: on }, c { like: b, xla: off } }")
    shared = Settings(backend=backend_named("cu118"), nearest=True, cuda_ceiling=(11, 0), worker="mac")
    a, b, c = (kind.settings(shared) for kind in loaded.profiles)
    assert a == Settings(backend=backend_named("cu118"), nearest=True)
    assert b == Settings(backend=backend_named("cpu"), nearest=True, xla="on")
    assert c == attrs.evolve(b, xla="off")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_as_windows_saves_it_reads_the_same(fleet, encoding):
    text = 'Workers {\r\n  a { Like: T4, Python: " 3.9" }  \r\n}\r\n'
    assert workers(fleet(text, encoding)) == {"a": attrs.evolve(T4, python="3.9")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("workers { a { like: t4, python: 3.10 } }", r"(?s)worker a: `python` is the number 3\.1.*quotes"),
        ("x: 1\nx: 2\nworkers { a { like: t4, glibc: 2.30 } }", r"(?s)worker a: `glibc`.*quotes"),
        ("", "no workers and no queues"),
        ("format: 2\nworkers { a: t4 }", "(?s)has format 2.*upgrade"),
        ("workers { a: t4 }\nqueue { b: t4 }", "did you mean queues"),
        ("workers: t4", "workers must be a block"),
        ("workers: [{ os: linux }]", "workers must be a block"),
        ("workers { a: 5 }", "worker a needs a name, a file or a block"),
        ("workers { a {} }", "worker a needs a name, a file or a block"),
        ("workers { a: h10 }", "(?s)worker a: .*did you mean h100"),
        ("workers { a: gone.json }", r"worker a: .*gone\.json"),
        ("workers { gpu.example.com: t4 }", "a name with dots needs quotes"),
        ("workers { a { liek: t4 } }", "did you mean like"),
        ("workers { a { like: t4, pyton: x } }", "did you mean python"),
        ("workers { a { like: t4, Like: h100 } }", "one key in two spellings"),
        ("workers { a { like: t4, backend: gpu } }", "worker a: `backend` cannot be 'gpu'"),
        ("workers { a: b, b: c, c: a }", "a is like b is like c is like a"),
        ("workers { a: t4 }\nqueues { a: h100 }", "another has its name"),
        ("queues { a: [] }", "queue a has no workers"),
        ("queues { a: [[t4]] }", "queue a needs a name"),
        ("workers { a: t4", r"fleet\.conf:\d+: not valid HOCON"),
        ('workers { "a\x1b[2J": t4 }', "control characters"),
        ("workers {" + "".join(f"w{n}: w{n + 1}\n" for n in range(2000)) + "}", "each like the next"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_gets_an_error_that_names_it(fleet, text, message):
    with pytest.raises(InputError, match=message):
        fleet(text)


def test_json_is_read_like_hocon_also_where_a_key_is_repeated(tmp_path):
    file = tmp_path / "fleet.json"
    file.write_text('{"workers": {"a": "t4"}, "workers": {"b.1": {"like": "h100", "python": "3.12"}}}')
    merged = load_fleet(str(file))
    file.write_text('{"workers": {"a": "t4", "b.1": {"like": "h100", "python": "3.12"}}}', "utf-16")
    assert load_fleet(str(file)) == merged
    assert list(merged.workers) == ["a", "b.1"]
